//go:build linux

package xtables

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// Supports returns an error that names the matches and targets that the kernel lacks. As
// in a rule, a target's name is in capitals. The kernel loads their modules if it can.
func (t Tool) Supports(extensions ...string) error {
	var conn nfnetlink.Conn
	defer conn.Close()
	var missing []string
	for _, name := range extensions {
		var err error
		if isTarget := name == strings.ToUpper(name); t.Backend == NFT {
			err = t.nftFindExtension(&conn, name, isTarget)
		} else {
			err = t.legacyFindExtension(name, isTarget)
		}
		switch {
		case errors.Is(err, unix.ENOENT):
			missing = append(missing, name)
		case err != nil && !errors.Is(err, unix.EPROTONOSUPPORT): // it is there, in other revisions
			return fmt.Errorf("%s: %w", t, err)
		}
	}
	if missing != nil {
		return fmt.Errorf("%s: the kernel lacks %s", t, strings.Join(missing, ", "))
	}
	return nil
}

// CanTranslate returns an error if the kernel has no NAT for the tool. The legacy
// back end can be asked only by opening the table, which then exists, empty.
func (t Tool) CanTranslate() (err error) {
	if t.Backend == Legacy {
		var info tableInfo
		copy(info.name[:], NAT)
		err = t.legacyGetsockopt(soGetInfo, unsafe.Pointer(&info), unsafe.Sizeof(info))
	} else {
		const probe = "sluice-nat-probe"
		chain := t.nftChainRequest(unix.NFT_MSG_NEWCHAIN, probe, unix.NFTA_CHAIN_NAME, probe)
		chain.Attrs = chain.Attrs.Text(unix.NFTA_CHAIN_TYPE, "nat").Nested(unix.NFTA_CHAIN_HOOK,
			nfnetlink.Attrs{}.Uint32(unix.NFTA_HOOK_HOOKNUM, unix.NF_INET_LOCAL_OUT).Uint32(unix.NFTA_HOOK_PRIORITY, 0))
		var conn nfnetlink.Conn
		defer conn.Close()
		err = conn.DryRun([]nfnetlink.Message{t.nftRequest(unix.NFT_MSG_NEWTABLE, probe), chain})
	}
	if err != nil {
		return fmt.Errorf("%s: the kernel has no nat table: %w", t, err)
	}
	return nil
}

func (t Tool) nftFindExtension(conn *nfnetlink.Conn, name string, isTarget bool) error {
	// The answer for a revision that exists claims to have more parts, and none comes. So ask for one that does not.
	const noRevision = 255
	const msgGet = 0 // NFNL_MSG_COMPAT_GET
	request := t.nftRequest(msgGet, "")
	kind := uint32(0)
	if isTarget {
		kind = 1
	}
	request.Subsystem = unix.NFNL_SUBSYS_NFT_COMPAT
	request.Attrs = nfnetlink.Attrs{}.Text(unix.NFTA_COMPAT_NAME, name).Uint32(unix.NFTA_COMPAT_REV, noRevision).Uint32(unix.NFTA_COMPAT_TYPE, kind)
	return conn.Do(request)
}

func (t Tool) legacyFindExtension(name string, isTarget bool) error {
	option := [...]uintptr{66, 68}[t.Family] // IPT_SO_GET_REVISION_MATCH, IP6T_SO_GET_REVISION_MATCH
	if isTarget {
		option++
	}
	var request [30]byte // struct xt_get_revision
	copy(request[:], name)
	return t.legacyGetsockopt(option, unsafe.Pointer(&request), unsafe.Sizeof(request))
}

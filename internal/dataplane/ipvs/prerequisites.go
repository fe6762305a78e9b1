//go:build linux

package ipvs

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/cloudflare/ipvs/netmask"

	"sluice/internal/dataplane"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

var extensions = []string{"set", "addrtype", "conntrack", "mark", "comment", "bpf", "recent", "statistic", "MARK", "DNAT", "MASQUERADE", "REJECT"}

// CheckPrerequisites probes IPVS, the scheduler, the types of set and the parts of rules.
func (d *DataPlane) CheckPrerequisites(ctx context.Context) []dataplane.Prerequisite {
	backend, backendErr := xtables.Detect(ctx)
	tool := xtables.Tool{Backend: backend}
	if backendErr == nil {
		backendErr = errors.Join(tool.Usable(), tool.Supports(extensions...))
	}
	err := lvs.Load()
	if errors.Is(err, os.ErrPermission) {
		return []dataplane.Prerequisite{{Description: "the NET_ADMIN capability", Err: err, Remediation: "run as root, or grant the container NET_ADMIN"}}
	}
	prerequisites := []dataplane.Prerequisite{{Description: "IPVS in the kernel", Err: err, Remediation: "load the kernel module ip_vs, or choose another mode"}}
	if err != nil {
		return prerequisites
	}
	tool.Family = netutil.IPv6
	return append(prerequisites, dataplane.Prerequisite{
		Description: fmt.Sprintf("the IPVS scheduler %q", d.options.Scheduler), Err: d.probeServer(netutil.IPv4, d.options.Scheduler),
		Remediation: "load its kernel module, such as ip_vs_rr, or change ipvs.scheduler",
	}, dataplane.Prerequisite{
		Description: "ipsets", Err: d.probeSets(),
		Remediation: "load the kernel modules ip_set_hash_ip, ip_set_hash_net, ip_set_hash_ipport, ip_set_hash_ipportnet and ip_set_bitmap_port",
	}, dataplane.Prerequisite{
		Description: "iptables", Err: backendErr,
		Remediation: "install iptables, load the kernel modules xt_set, xt_addrtype, xt_conntrack, xt_mark, xt_comment, xt_bpf, xt_recent, xt_statistic, xt_nat, " +
			"xt_MASQUERADE and ipt_REJECT, and run with CAP_NET_RAW and a writable /run/xtables.lock",
	}, dataplane.Prerequisite{
		Description: "IPVS and iptables for IPv6", Err: errors.Join(d.probeServer(netutil.IPv6, d.options.Scheduler), tool.Usable(), tool.Supports(extensions...)), IPv6Only: true,
		Remediation: "use a kernel with CONFIG_IP_VS_IPV6, install ip6tables, and load the kernel module ip6t_REJECT",
	})
}

// probeServer makes a virtual server at a reserved address, and deletes it. Nothing else tells whether a scheduler exists.
func (d *DataPlane) probeServer(family netutil.IPFamily, scheduler string) error {
	addr := getReservedAddrs(family).drop
	config := lvs.Server(netutil.Key{Addr: addr, Port: 1, Protocol: netutil.TCP})
	config.Scheduler, config.Netmask = scheduler, netmask.MaskFrom(addr.BitLen(), addr.BitLen())
	_ = d.conn.DeleteServer(config) // a process may have died in between
	if err := d.conn.AddServer(config); err != nil {
		return err
	}
	return d.conn.DeleteServer(config)
}

func (d *DataPlane) probeSets() (err error) {
	for _, r := range []setRole{owned, allowedSources, healthPorts, serviceRanges, localAddrs} {
		err = errors.Join(err, d.sets.Supports(r.set(netutil.IPv4)))
	}
	return err
}

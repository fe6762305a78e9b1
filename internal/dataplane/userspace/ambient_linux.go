package userspace

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/ipset"
	"sluice/internal/linux/nfnetlink"
)

// What Istio's node agent creates in the node's network namespace in ambient mode, with its iptables
// and nftables back ends. Its rules there mark connections from the node's sockets as kubelet's probes.
const (
	ambientIPSet = "istio-inpod-probes-v4"
	ambientTable = "istio-ambient-nat"
)

// checkAmbient returns an error if Istio's ambient mode is on the node. Without NET_ADMIN it finds nothing.
func checkAmbient() error {
	var sets ipset.Conn
	defer sets.Close()
	if names, _ := sets.Names(); slices.Contains(names, ambientIPSet) {
		return newAmbientError("the ipset " + ambientIPSet)
	}
	var conn nfnetlink.Conn
	defer conn.Close()
	_, err := conn.Fetch(nfnetlink.Message{
		Subsystem: unix.NFNL_SUBSYS_NFTABLES, Command: unix.NFT_MSG_GETTABLE, Family: unix.NFPROTO_INET,
		Attrs: nfnetlink.Attrs{}.Text(unix.NFTA_TABLE_NAME, ambientTable),
	})
	if err == nil {
		return newAmbientError("the nftables table inet " + ambientTable)
	}
	return nil
}

func newAmbientError(evidence string) error {
	return fmt.Errorf("ambient mode is in use (%s), and relayed clients would pass for kubelet's probes and skip Istio's policy", evidence)
}

//go:build linux

package migration_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os/exec"
	"testing"
	"time"

	"sluice/internal/agent/migration"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/test/framework/sandbox"
)

var (
	nft      = xtables.Tool{Backend: xtables.NFT}
	excluded = []netip.Prefix{netip.MustParsePrefix("10.96.9.0/24")}
	foreign  = []string{"10.0.0.1:6443", "10.96.9.1:80"}
)

const (
	listServers = `ipvsadm -Sn | awk '$1 == "-A" {print $3}' | LC_ALL=C sort; `
	listOthers  = `ipset list -n; ip -o link show type dummy | cut -d' ' -f2; ip route show table all proto 83; ip -6 route show table all proto 83; { ipt -S; ipt -t nat -S; } | sed /^-P/d`
)

func createIPVSState(t *testing.T) {
	xtablestest.Isolate(t)
	sandbox.Require(t, "ipvs", exec.Command("ipvsadm", "-Ln").Run())
	xtablestest.Shell(t, nft, `ip -batch - <<-END
		link set lo up
		addr add 10.0.0.1/32 dev lo
		addr add fd00::1/128 dev lo
		link add kube-ipvs0 type dummy
		addr add 10.96.0.1/32 dev kube-ipvs0
		addr add 10.96.0.2/32 dev kube-ipvs0
		addr add fd96::1/128 dev kube-ipvs0
	END
	ipvsadm -R <<-END
		-A -t 10.96.0.1:80
		-a -t 10.96.0.1:80 -r 10.1.0.1:80 -m
		-A -u [fd96::1]:53
		-A -t 10.0.0.1:30080
		-A -t [fd00::1]:443
		-A -t 10.0.0.1:6443
		-A -t 10.96.9.1:80
	END
	ipset restore <<-END
		create KUBE-NODE-PORT-TCP bitmap:port range 0-65535
		add KUBE-NODE-PORT-TCP 30080
		create KUBE-CLUSTER-IP hash:ip,port
		add KUBE-CLUSTER-IP 10.96.9.1,tcp:80
		create KUBE-6-EXTERNAL-IP hash:ip,port family inet6
		add KUBE-6-EXTERNAL-IP fd00::1,tcp:443
		create KUBE-6-LOAD-BALANCER-SOURCE-CID hash:ip,port,net family inet6
		create KUBE-IPVS-IPS hash:ip
		create KUBE-SRC-OF-ANOTHER hash:ip
	END
	ipt -N KUBE-IPVS-FILTER; ipt -A KUBE-IPVS-FILTER -m set --match-set KUBE-IPVS-IPS dst -j RETURN; ipt -A INPUT -j KUBE-IPVS-FILTER`)
}

func TestIPVSIsAdoptedOrRemoved(t *testing.T) {
	createIPVSState(t)
	before := xtablestest.Shell(t, nft, listServers)
	sandbox.RequireNoError(t, migration.Remove(t.Context(), migration.Options{AdoptIPVS: true, Drain: true}))
	xtablestest.Expect(t, nft, listServers+"ip -o addr show kube-ipvs0 | awk '{print $4}'; "+listOthers,
		before, lvs.PlaceholderAddr.String()+"/32", "KUBE-SRC-OF-ANOTHER", "kube-ipvs0:")

	createIPVSState(t)
	sandbox.RequireNoError(t, migration.Remove(t.Context(), migration.Options{ExcludeCIDRs: excluded}))
	xtablestest.Expect(t, nft, listServers+listOthers, append(foreign, "KUBE-SRC-OF-ANOTHER")...)
}

func TestIPVSDrainIsPreparedWithoutRemovingAnything(t *testing.T) {
	createIPVSState(t)
	before := xtablestest.Shell(t, nft, listServers)
	sandbox.RequireNoError(t, migration.PrepareDrain(t.Context()))
	xtablestest.Expect(t, nft, listServers+`for a in 10.96.0.1 fd96::1; do ip route get $a | grep -oE 'src \S+'; done; ipt -t nat -S POSTROUTING | sed 1d`,
		before, "src 10.0.0.1", "src fd00::1", "-A POSTROUTING -j SLUICE-DRAIN")
}

func TestIPVSAddressesStayWhileSocketsUseThem(t *testing.T) {
	createIPVSState(t)
	var sockets []net.Conn
	for _, address := range []string{"10.96.0.1:9", "[fd96::1]:9"} {
		socket, err := net.Dial("udp", address)
		sandbox.RequireNoError(t, err)
		sockets = append(sockets, socket)
	}
	options := migration.Options{Drain: true, ExcludeCIDRs: excluded}
	for timeout := 2 * time.Second; xtablestest.Shell(t, nft, "ip -o addr show to 10.96.0.2") != ""; timeout *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		err := migration.Remove(ctx, options)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("the drain ended with %v", err)
		}
	}
	xtablestest.Expect(t, nft, listServers, foreign...)
	xtablestest.Expect(t, nft, `for a in 10.96.0.1 fd96::1; do ip route get $a | grep -oE '^local|src \S+'; done; ipt -S INPUT | sed 1d`,
		"local", "src 10.0.0.1", "local", "src fd00::1", "-A INPUT -j KUBE-IPVS-FILTER")

	for _, socket := range sockets {
		socket.Close()
	}
	sandbox.RequireNoError(t, migration.Remove(t.Context(), options))
	xtablestest.Expect(t, nft, listServers+listOthers, append(foreign, "KUBE-SRC-OF-ANOTHER")...)
}

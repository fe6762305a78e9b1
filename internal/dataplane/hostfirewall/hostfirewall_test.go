//go:build linux

package hostfirewall_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

var allOptions = hostfirewall.Options{Accept: true, GuardResets: true, MasqueradeBit: 14}

const (
	hint      = "ipt -t mangle -N KUBE-IPTABLES-HINT; "
	listRules = "{ ipt -S; ipt -t nat -S; } | sed /^-P/d"
)

func startFirewall(t *testing.T, options hostfirewall.Options) dataplane.DataPlane {
	t.Helper()
	rules := hostfirewall.New(options)
	p := model.Plan{Families: []netutil.IPFamily{netutil.IPv4, netutil.IPv6}}
	p.HealthPorts.Added = []uint16{30001}
	_, err := rules.FullSync(t.Context(), &p)
	sandbox.RequireNoError(t, err)
	sandbox.RequireNoError(t, rules.DetectDrift(t.Context()))
	return rules
}

func TestAcceptsStandWhereKubeProxysWould(t *testing.T) {
	const policy, firewall, ours = "-A FORWARD -j cali-FORWARD", "-A FORWARD -j FIREWALL", "-A FORWARD -j SLUICE-FORWARD"
	for name, c := range map[string]struct {
		setUp    string
		expected []string
	}{
		"before a firewall":     {"ipt " + firewall, []string{ours, firewall}},
		"after a policy engine": {"ipt " + policy + "; ipt " + firewall, []string{policy, ours, firewall}},
		"at kube-proxy's jump": {"ipt " + firewall + "; ipt -N KUBE-FORWARD; ipt -A FORWARD -j KUBE-FORWARD",
			[]string{firewall, ours, "-A FORWARD -j KUBE-FORWARD"}},
		"not moved past later insertions": {"ipt -N SLUICE-FORWARD; ipt " + firewall + "; ipt " + ours, []string{firewall, ours}},
		"moved when out of reach":         {"ipt -N SLUICE-FORWARD; ipt -A FORWARD -j DROP; ipt " + ours, []string{ours, "-A FORWARD -j DROP"}},
	} {
		t.Run(name, func(t *testing.T) {
			xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
				xtablestest.Shell(t, tool, hint+"ipt -N cali-FORWARD; ipt -N FIREWALL; "+c.setUp)
				for range 2 { // a restart changes nothing
					startFirewall(t, allOptions)
					xtablestest.Expect(t, tool, "ipt -S FORWARD | sed '/^-P/d; /RESETS/d'", c.expected...)
				}
			})
		})
	}
}

func TestTheProbeDirectlyPrecedesKubeProxysJump(t *testing.T) {
	const kubeJump = "ipt -t nat -I PREROUTING -m comment --comment 'kubernetes service portals' -j KUBE-SERVICES"
	const listTargets = "ipt -t nat -S PREROUTING | sed -n 's/.* -j //p'"
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, hint+"for chain in BEFORE AFTER KUBE-SERVICES; do ipt -t nat -N $chain; done; ipt -t nat -A PREROUTING -j AFTER; "+
			kubeJump+"; ipt -t nat -I PREROUTING -j BEFORE")
		startFirewall(t, allOptions)
		xtablestest.Expect(t, tool, listTargets, "BEFORE", "SLUICE-SERVICES", "KUBE-SERVICES", "AFTER")

		// kube-proxy's nftables mode deletes the jump, and its iptables mode inserts a new one.
		xtablestest.Shell(t, tool, strings.Replace(kubeJump, "-I", "-D", 1))
		startFirewall(t, allOptions)
		xtablestest.Expect(t, tool, listTargets, "BEFORE", "SLUICE-SERVICES", "KUBE-SERVICES", "AFTER")
		xtablestest.Shell(t, tool, strings.Replace(kubeJump, "-I", "-D", 1)+"; "+kubeJump)
		startFirewall(t, allOptions)
		xtablestest.Expect(t, tool, listTargets, "SLUICE-SERVICES", "KUBE-SERVICES", "BEFORE", "AFTER")
	})
}

func TestKubeProxysTableKeepsAChainAndIsCreatedOnlyOnRequest(t *testing.T) {
	xtablestest.Isolate(t)
	tool := xtables.Tool{Backend: xtables.NFT}
	const countChains = "nft list chains | awk '/^table/ {table = $2 \" \" $3} /chain / && table ~ /kube-proxy/ {print table}' | uniq"
	rules := startFirewall(t, allOptions)
	xtablestest.Expect(t, tool, countChains)

	xtablestest.Shell(t, tool, "nft 'add table ip kube-proxy; add chain ip kube-proxy nat-prerouting'")
	if rules.DetectDrift(t.Context()) == nil {
		t.Error("DetectDrift missed kube-proxy's table")
	}
	startFirewall(t, allOptions)
	xtablestest.Expect(t, tool, countChains, "ip kube-proxy")

	afterReboot := allOptions
	afterReboot.CreateKubeProxyTable = true
	xtablestest.Shell(t, tool, "nft flush ruleset")
	rules = startFirewall(t, afterReboot)
	xtablestest.Expect(t, tool, countChains, "ip kube-proxy", "ip6 kube-proxy")
	sandbox.RequireNoError(t, rules.Remove(t.Context()))
	xtablestest.Expect(t, tool, countChains)
}

func TestTheResetGuardComesBeforeForeignRules(t *testing.T) {
	const guard = " -p tcp -m tcp --tcp-flags RST RST -j SLUICE-RESETS"
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, hint+"ipt -A FORWARD -j ACCEPT; ipt -A OUTPUT -j ACCEPT")
		startFirewall(t, allOptions)
		xtablestest.Expect(t, tool, "{ ipt -S FORWARD; ipt -S OUTPUT; } | sed /^-P/d",
			"-A FORWARD -j SLUICE-FORWARD", "-A FORWARD"+guard, "-A FORWARD -j ACCEPT", "-A OUTPUT"+guard, "-A OUTPUT -j ACCEPT")
	})
}

func TestDriftIsDetectedAndRepaired(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, hint)
		rules := startFirewall(t, allOptions)
		expectedRules := xtablestest.Shell(t, tool, listRules)
		for _, drift := range []string{
			"ipt -F FORWARD", "ipt -F SLUICE-HEALTH", "ipt -F; ipt -X", "ipt -t nat -F POSTROUTING", "ipt -t nat -F KUBE-MARK-MASQ",
			"ipt -t nat -F KUBE-SERVICES", "ipt -t nat -F OUTPUT",
		} {
			xtablestest.Shell(t, tool, drift)
			if rules.DetectDrift(t.Context()) == nil {
				t.Errorf("%s went unnoticed", drift)
			}
			rules = startFirewall(t, allOptions)
			xtablestest.Expect(t, tool, listRules, expectedRules)
		}
		xtablestest.Shell(t, tool, "ipt -I FORWARD -i x -j DROP; ipt -t nat -A PREROUTING -j KUBE-MARK-MASQ")
		sandbox.RequireNoError(t, rules.DetectDrift(t.Context()))
		t.Setenv("PATH", "") // with nothing changed, no process is needed
		sandbox.RequireNoError(t, rules.DetectDrift(t.Context()))
		sandbox.RequireNoError(t, rules.PartialSync(t.Context(), &model.Change{}))
	})
}

func TestHealthPortsFollowThePlan(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, hint)
		rules := startFirewall(t, allOptions)
		change := model.Change{HealthPorts: model.Delta[uint16]{Removed: []uint16{30001}}}
		for port := range uint16(16) {
			change.HealthPorts.Added = append(change.HealthPorts.Added, port+1)
		}
		sandbox.RequireNoError(t, rules.PartialSync(t.Context(), &change))
		sandbox.RequireNoError(t, rules.DetectDrift(t.Context()))
		tool.Family = netutil.IPv6
		xtablestest.Expect(t, tool, "ipt -S SLUICE-HEALTH | cut -d' ' -f8 -s", "1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", "16")
	})
}

func TestRemove(t *testing.T) {
	for name, c := range map[string]struct{ setUp, keptChains string }{
		"all of it":          {"true", "0"},
		"portmap jumps":      {"ipt -t nat -N CNI-DN; ipt -t nat -A CNI-DN -j KUBE-MARK-MASQ", "2"},
		"kube-proxy is back": {"ipt -t nat -D KUBE-MARK-MASQ 1", "2"},
	} {
		t.Run(name, func(t *testing.T) {
			xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
				xtablestest.Shell(t, tool, hint)
				startFirewall(t, allOptions)
				xtablestest.Shell(t, tool, c.setUp)
				sandbox.RequireNoError(t, hostfirewall.New(hostfirewall.Options{}).Remove(t.Context()))
				xtablestest.Expect(t, tool, listRules+" | sed -n /SLUICE/p")
				xtablestest.Expect(t, tool, listRules+" | grep -cE -- '-A KUBE-MARK-MASQ|-A POSTROUTING' || true", c.keptChains)
			})
		})
	}
}

func TestOtherOptionsRulesGo(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, hint)
		startFirewall(t, allOptions)
		startFirewall(t, hostfirewall.Options{Accept: true, MasqueradeBit: 31})
		xtablestest.Expect(t, tool, "ipt -S | grep -E 'RESETS|mark'", "-A SLUICE-FORWARD -m mark --mark 0x80000000/0x80000000 -j ACCEPT")
		startFirewall(t, hostfirewall.Options{})
		xtablestest.Expect(t, tool, "ipt -S | sed /^-P/d")
	})
}

func TestUnavailableIPTablesIsRetried(t *testing.T) {
	xtablestest.Isolate(t)
	path, tool := os.Getenv("PATH"), xtables.Tool{Backend: xtables.NFT}
	t.Setenv("PATH", "")
	rules := startFirewall(t, allOptions) // the host has no iptables rules either
	if dataplane.JoinUnmet(rules.CheckPrerequisites(t.Context()), netutil.IPv4) == nil {
		t.Error("CheckPrerequisites reports nothing missing")
	}
	t.Setenv("PATH", path)
	sandbox.RequireNoError(t, rules.CollectGarbage(t.Context()))
	sandbox.RequireNoError(t, rules.DetectDrift(t.Context()))
	xtablestest.Expect(t, tool, "ipt -S | grep -c -- '-j SLUICE-FORWARD'", "1")
}

func TestUnavailableIPTablesFailsWhereTheHostUsesIt(t *testing.T) {
	xtablestest.Isolate(t)
	xtablestest.Shell(t, xtables.Tool{Backend: xtables.Legacy}, hint+"ipt -P FORWARD DROP")
	t.Setenv("XTABLES_LOCKFILE", t.TempDir()+"/absent/lock")
	if _, err := hostfirewall.New(allOptions).FullSync(t.Context(), &model.Plan{Families: []netutil.IPFamily{netutil.IPv4}}); !errors.Is(err, xtables.ErrUnavailable) {
		t.Errorf("got %v, expected ErrUnavailable", err)
	}
	startFirewall(t, hostfirewall.Options{}) // kube-proxy's nftables mode needs no iptables either
}

//go:build linux

package xtables_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/test/framework/sandbox"
)

func TestReadingStartsNoProcessAndCreatesNoTable(t *testing.T) {
	xtablestest.Isolate(t)
	path := os.Getenv("PATH")
	t.Setenv("PATH", "")
	for _, tool := range xtables.All() {
		_, stampErr := tool.Stamp(xtables.NAT, "OUTPUT")
		_, readErr := tool.Read(t.Context(), xtables.NAT, "OUTPUT")
		_, saveErr := tool.Save(t.Context(), xtables.NAT, nil)
		all := func(string) bool { return true }
		sandbox.RequireNoError(t, errors.Join(stampErr, readErr, saveErr,
			tool.Unhook(t.Context(), xtables.NAT, all), tool.DeleteChains(t.Context(), xtables.NAT, all)))
	}
	t.Setenv("PATH", path)
	xtablestest.Expect(t, xtables.Tool{}, "nft list tables; cat /proc/net/ip_tables_names /proc/net/ip6_tables_names")
}

func TestDetect(t *testing.T) {
	const busyNFT = "iptables-nft -A INPUT -j ACCEPT; iptables-nft -A OUTPUT -j ACCEPT; "
	for name, c := range map[string]struct {
		setUp    string
		expected xtables.Backend
	}{
		"empty host":         {"true", xtables.NFT},
		"only legacy":        {"ip6tables-legacy -P FORWARD DROP", xtables.Legacy},
		"hint beats rules":   {busyNFT + "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT", xtables.Legacy},
		"hint beats proxy":   {"iptables-legacy -N KUBE-FORWARD; iptables-nft -t mangle -N KUBE-IPTABLES-HINT", xtables.NFT},
		"kube-proxy":         {busyNFT + "iptables-legacy -N KUBE-FORWARD", xtables.Legacy},
		"own chains":         {busyNFT + "iptables-legacy -N SLUICE-FORWARD", xtables.Legacy},
		"empty legacy table": {busyNFT + "iptables-legacy -S", xtables.NFT},
		"policy counts":      {"iptables-nft -N X; iptables-legacy -P FORWARD DROP", xtables.Legacy},
	} {
		t.Run(name, func(t *testing.T) {
			xtablestest.Isolate(t)
			xtablestest.Shell(t, xtables.Tool{}, c.setUp)
			if got, err := xtables.Detect(t.Context()); got != c.expected || err != nil {
				t.Errorf("got %q, %v; expected %q", got, err, c.expected)
			}
		})
	}
}

func TestPlainProgramsServeTheirOwnBackendOnly(t *testing.T) {
	xtablestest.Isolate(t)
	dir := t.TempDir()
	multi, err := exec.LookPath("xtables-legacy-multi")
	sandbox.RequireNoError(t, err)
	for _, name := range []string{"iptables", "iptables-save", "iptables-restore"} {
		sandbox.RequireNoError(t, os.Symlink(multi, dir+"/"+name))
	}
	t.Setenv("PATH", dir)
	if got, err := xtables.Detect(t.Context()); got != xtables.Legacy || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	if err := (xtables.Tool{Backend: xtables.NFT}).Installed(); !errors.Is(err, xtables.ErrUnavailable) {
		t.Errorf("the nft back end: %v", err)
	}
}

func TestAnyCommentStaysAComment(t *testing.T) {
	pieces := []string{`"`, `'`, `\`, "\n", "\r", " ", "\x00", "é", "-j DROP", "-t nat", "--table", "-", "#", "COMMIT", strings.Repeat("x", 200)}
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		random := rand.New(rand.NewPCG(1, 2))
		rules := make([]xtables.Rule, 300)
		for i := range rules {
			var text strings.Builder
			for range random.IntN(5) {
				text.WriteString(pieces[random.IntN(len(pieces))])
			}
			rules[i] = xtables.Comment(text.String()) + " -j RETURN"
		}
		var script xtables.Script
		script.Table(xtables.Filter).Write("C", rules...)
		sandbox.RequireNoError(t, tool.Restore(t.Context(), &script))
		chains, err := tool.Read(t.Context(), xtables.Filter, "C", "ABSENT")
		sandbox.RequireNoError(t, err)
		if targets := chains.Targets(); len(chains) != 1 || len(chains["C"].Rules) != len(rules) || len(targets) != 1 || !targets["RETURN"] {
			t.Errorf("read back %v", chains)
		}
	})
}

func TestUnhookAndDeleteKeepChainsInUse(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, `for c in OLD-A OLD-B OLD-USED OTHER; do ipt -N $c; done
			ipt -A INPUT -m comment --comment "it's \"-j OTHER\"" -j OLD-A; ipt -A INPUT -j OLD-A; ipt -A INPUT -j OLD-A
			ipt -A INPUT -m comment --comment "-j OLD-A" -j OTHER
			ipt -A OLD-A -g OLD-B; ipt -A OLD-USED -j OLD-B; ipt -A OTHER -j OLD-USED`)
		old := func(chain string) bool { return strings.HasPrefix(chain, "OLD-") }
		sandbox.RequireNoError(t, tool.Unhook(t.Context(), xtables.Filter, old))
		sandbox.RequireNoError(t, tool.DeleteChains(t.Context(), xtables.Filter, old))
		xtablestest.Expect(t, tool, "ipt -S | grep -v ^-P",
			"-N OLD-USED", "-N OTHER", `-A INPUT -m comment --comment "-j OLD-A" -j OTHER`, "-A OTHER -j OLD-USED")
	})
}

func TestRestoreWaitsForTheLockUntilItsContextEnds(t *testing.T) {
	xtablestest.Isolate(t)
	lock, err := os.Create(os.Getenv("XTABLES_LOCKFILE"))
	sandbox.RequireNoError(t, err)
	sandbox.RequireNoError(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	var script xtables.Script
	script.Table(xtables.Filter).Write("C")
	tool := xtables.Tool{Backend: xtables.Legacy}
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := tool.Restore(ctx, &script); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while the lock is held: %v", err)
	}
	time.AfterFunc(50*time.Millisecond, func() { lock.Close() })
	sandbox.RequireNoError(t, tool.Restore(t.Context(), &script))
}

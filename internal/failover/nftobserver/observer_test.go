//go:build linux

package nftobserver

import (
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"sluice/internal/failover"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func runShell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func TestTablesRoundTripThroughNFTAndAreRestoredAfterFlush(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		_, err := exec.LookPath("nft")
		sandbox.Require(t, "nft", err)
		const element = "10.244.1.2 . 8080 . 10.96.0.1 . 80"
		w := New([]netutil.IPFamily{netutil.IPv4, netutil.IPv6}, false, "")
		d := failover.RemovedBackend{Key: netutil.Key{Addr: netip.MustParseAddr("10.96.0.1"), Port: 80}, Backend: netip.MustParseAddrPort("10.244.1.2:8080")}
		w.SetRemoved(d, true)
		sandbox.RequireNoError(t, w.Sync())
		if !w.isFreeOfDrift() {
			t.Error("drift detected in new tables")
		}
		runShell(t, "nft list ruleset | (echo flush ruleset; cat) | nft --check -f -; nft flush ruleset")
		w.nextDriftCheck = time.Time{}
		sandbox.RequireNoError(t, w.Sync())
		if ruleset := runShell(t, "nft list ruleset"); !strings.Contains(ruleset, element) {
			t.Errorf("after the repair:\n%s", ruleset)
		}
		w.SetRemoved(d, false)
		sandbox.RequireNoError(t, w.Sync())
		if ruleset := runShell(t, "nft list ruleset"); strings.Contains(ruleset, "10.244.1.2") {
			t.Errorf("after the backend's return:\n%s", ruleset)
		}
		sandbox.RequireNoError(t, w.Stop())
		if left := runShell(t, "nft list ruleset"); left != "" {
			t.Error(left)
		}
	})
}

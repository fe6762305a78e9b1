//go:build linux

package cluster

import (
	"fmt"
	"net/url"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// The node reaches the one real server at three ports, so that each address can fail by itself.
func TestAPIServerFailover(t *testing.T) {
	c := newCluster(t)
	server := sandbox.Must(url.Parse(c.api.URL))
	runNFT := func(format string, args ...any) { sandbox.Must(c.node.Run("nft", fmt.Sprintf(format, args...))) }
	runNFT(`add table ip servers { chain output { type nat hook output priority 0; ip daddr %s tcp dport 7001-7003 dnat to %s; }
		chain faults { type filter hook output priority -150; }; }`, server.Hostname(), server.Host)
	service := c.addService(1, "", c.red)
	c.start(fmt.Sprintf("--api-servers=%s:7001,%[1]s:7002,https://%[1]s:7003", server.Hostname()))
	c.waitForReply(service, c.red)

	portPattern := regexp.MustCompile(`API server at https://[0-9.]+:(\d+), one of 3`)
	getCurrentPort := func() string {
		status := sandbox.Must(c.node.Run("sh", "-c", sluicebin.Path()+" status || true"))
		port := portPattern.FindStringSubmatch(status)
		if port == nil {
			t.Fatalf("status names no server:\n%s", status)
		}
		return port[1]
	}
	for i, fault := range []string{"reject with tcp reset", "drop"} {
		failedPort, backend := getCurrentPort(), []*testbed.Host{c.blue, c.red}[i]
		runNFT("add rule ip servers faults tcp dport %s %s", failedPort, fault)
		c.waitUntil(func() error {
			if getCurrentPort() == failedPort {
				return fmt.Errorf("the agent still uses port %s after the fault %q", failedPort, fault)
			}
			return nil
		})
		c.setBackend(1, backend)
		c.waitForReply(service, backend)
	}
}

func TestOldKernelGetsNFTablesOnlyByName(t *testing.T) {
	_, err := exec.LookPath("setarch")
	sandbox.Require(t, "setarch", err)
	node := sandbox.Must(sandbox.New(t).AddNode("node", testbed.NodeOptions{}))
	for mode, expected := range map[string]string{
		"":         "mode iptables, for IPv4 and IPv6: no mode is set, and mode nftables needs Linux 5.13 or later, and this is 2.6.",
		"nftables": "would run in mode nftables",
	} {
		out, err := node.Run("setarch", "--uname-2.6", sluicebin.Path(), "check", "--proxy-mode="+mode, "--manifests="+t.TempDir())
		if err != nil || !strings.Contains(out, expected) {
			t.Errorf("mode %q: got %v, expected %q in:\n%s", mode, err, expected, out)
		}
	}
}

//go:build linux && e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

const trial = "docs/trial.md"

// comparison is a part of the output of "sluice compare -o json".
type comparison struct {
	Agreed      int
	Differences []struct{ Kind string }
}

func (c *cluster) getComparison(n *node) (result comparison, _ error) {
	stdout, err := c.runScript(`pod=$(kubectl -n kube-system get pods -l app.kubernetes.io/name=sluice-dry-run --field-selector=spec.nodeName=` + n.Name + ` -o name)
		kubectl -n kube-system exec "$pod" -- sluice compare -o json`)
	if stdout == "" { // otherwise err is the exit status that reports a difference
		return result, err
	}
	return result, json.Unmarshal([]byte(stdout), &result)
}

func TestDryRun(t *testing.T) {
	c := getCluster(t)
	c.runUnderTraffic(t, "healthy nodes", c.nodes, func(t *testing.T) {
		c.runDocumented(t, trial, "deploy/dry-run.yaml")
		for _, n := range c.nodes {
			sandbox.RequireNoError(t, waitUntil(func() error {
				result, err := c.getComparison(n)
				if len(result.Differences) > 0 {
					return testbed.Permanent(fmt.Errorf("%s: expected no difference, got %+v", n.Name, result))
				}
				if err != nil || result.Agreed < 200 {
					return fmt.Errorf("%s: %d connections agree, expected 200: %w", n.Name, result.Agreed, err)
				}
				return nil
			}))
			requireNoSluiceRules(t, n)
		}
		c.runDocumented(t, trial, "sluice compare")
		requireProxy(t, kubeProxy, c.nodes...)
	})
	t.Run("planted difference", func(t *testing.T) {
		// Divert CoreDNS's metrics port, which no other client uses, to a backend of web.
		n, target := c.nodes[2], testbed.To(testbed.TCP, netip.MustParseAddr("10.96.0.10"), 9153)
		backendIP := c.mustRunScript(t, "kubectl get pods -l app=web -o jsonpath='{.items[0].status.podIP}'")
		rule := "OUTPUT -t nat -d 10.96.0.10 -p tcp --dport 9153 -j DNAT --to-destination " + backendIP + ":8080"
		sandbox.Must(n.Run("iptables-nft", strings.Fields("-I "+rule)...))
		defer func() { sandbox.Must(n.Run("iptables-nft", strings.Fields("-D "+rule)...)) }()
		sandbox.RequireNoError(t, waitUntil(func() error {
			if _, err := n.Request(target, 10*time.Second); err != nil {
				return err
			}
			if result, err := c.getComparison(n); len(result.Differences) != 1 || result.Differences[0].Kind != "OtherBackend" {
				return fmt.Errorf("expected one difference of kind OtherBackend, got %+v: %w", result, err)
			}
			return nil
		}))
	})
	c.runDocumented(t, trial, "delete daemonset/sluice-dry-run")
}

func TestOneService(t *testing.T) {
	c := getCluster(t)
	requireKubeProxyServesWeb := func(t *testing.T, expected bool) {
		for _, n := range c.nodes {
			sandbox.RequireNoError(t, waitUntil(func() error {
				rules, err := n.Run("iptables-nft", "-t", "nat", "-S", "KUBE-SERVICES")
				if served := strings.Contains(rules, webClusterIP.String()); err != nil || served != expected {
					return fmt.Errorf("%s: kube-proxy has a rule for web: %t, expected %t: %w", n.Name, served, expected, err)
				}
				return nil
			}))
		}
		requireProxy(t, kubeProxy, c.nodes...)
	}
	c.runUnderTraffic(t, "move", c.nodes, func(t *testing.T) {
		c.runDocumented(t, trial, "serviceProxyName")
		c.runDocumented(t, trial, "service-proxy-name=sluice")
		requireKubeProxyServesWeb(t, false)
	})
	c.runUnderTraffic(t, "move back", c.nodes, func(t *testing.T) {
		c.runDocumented(t, trial, "service-proxy-name-")
		requireKubeProxyServesWeb(t, true)
		for _, n := range c.nodes {
			sandbox.RequireNoError(t, waitUntil(func() error {
				if table, err := n.Run("sh", "-ec", `nft list ruleset ip | sed -n '\|^table ip sluice/sluice|,/^}/p'`); err != nil || strings.Contains(table, webClusterIP.String()) {
					return fmt.Errorf("%s: Sluice still serves web: %w", n.Name, err)
				}
				return nil
			}))
		}
		c.runDocumented(t, trial, "helm uninstall sluice-trial")
		c.testUninstall(t)
	})
}

func TestNodePool(t *testing.T) {
	c := getCluster(t)
	c.runUnderTraffic(t, "move", c.nodes, func(t *testing.T) {
		c.runDocumented(t, trial, "nodeSelector.service-proxy")
		c.runDocumented(t, trial, "pool=canary service-proxy=sluice")
		requireProxy(t, "nftables", c.nodes[2])
		requireProxy(t, kubeProxy, c.nodes[:2]...)
	})
	c.runUnderTraffic(t, "move back", c.nodes, func(t *testing.T) {
		c.runDocumented(t, trial, "pool=canary service-proxy-")
		requireProxy(t, kubeProxy, c.nodes...)
	})
}

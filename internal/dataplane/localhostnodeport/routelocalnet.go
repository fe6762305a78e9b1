//go:build linux

package localhostnodeport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"sluice/internal/linux/xtables"
)

const (
	routeLocalnetPath = "/proc/sys/net/ipv4/conf/all/route_localnet"
	guardChain        = "SLUICE-LOCALNET"
)

// guardLayout keeps neighbours from the node's loopback services (CVE-2020-8558).
var guardLayout = xtables.Layout{Table: xtables.Filter, Chains: []xtables.OwnChain{{
	Name:  guardChain,
	Rules: []xtables.Rule{"-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"},
	Hooks: []xtables.Hook{{From: "INPUT", Jump: "-d 127.0.0.0/8 ! -i lo -j " + guardChain, Position: xtables.First}},
}}}

// routeLocalnet is kube-proxy's method, for IPv4 on a kernel without nftables.
type routeLocalnet struct {
	tool    xtables.Tool
	checker xtables.Checker
}

// enable writes the guard first.
func (l *routeLocalnet) enable(ctx context.Context) (err error) {
	l.tool.Backend, err = xtables.Detect(ctx)
	if err != nil {
		return err
	}
	if err := l.tool.Install(ctx, guardLayout); err != nil {
		return err
	}
	return setRouteLocalnet("1")
}

func (l *routeLocalnet) check(ctx context.Context) error {
	_, err := l.checker.Check(ctx, l.tool, guardLayout)
	return err
}

// setRouteLocalnet writes only a different value, since a container may have /proc/sys read-only.
func setRouteLocalnet(value string) error {
	if current, err := os.ReadFile(routeLocalnetPath); err == nil && string(bytes.TrimSpace(current)) == value {
		return nil
	}
	if err := os.WriteFile(routeLocalnetPath, []byte(value), 0); err != nil {
		return fmt.Errorf("setting route_localnet to %s for localhost NodePorts: %w", value, err)
	}
	return nil
}

// disableRouteLocalnet removes the guard. It leaves the sysctl on only behind KUBE-FIREWALL, the guard of kubelet and kube-proxy.
func disableRouteLocalnet(ctx context.Context) error {
	for _, backend := range []xtables.Backend{xtables.NFT, xtables.Legacy} {
		tool := xtables.Tool{Backend: backend}
		guards, err := tool.FilterExisting(ctx, xtables.Filter, guardChain, "KUBE-FIREWALL")
		if err != nil && !errors.Is(err, xtables.ErrUnavailable) {
			return err
		}
		if !slices.Contains(guards, guardChain) {
			continue
		}
		if len(guards) == 1 {
			if err := setRouteLocalnet("0"); err != nil {
				return err
			}
		}
		if err := tool.RemoveChains(ctx, xtables.Filter, guardChain); err != nil {
			return err
		}
	}
	return nil
}

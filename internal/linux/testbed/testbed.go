//go:build linux

package testbed

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const switchBridge = "switch"

var (
	// Subnet holds the switch, the nodes and the outside hosts.
	Subnet = MustPrefixes("192.0.2.0/24", "2001:db8::/64")
	// ClusterCIDR holds the pods of all nodes.
	ClusterCIDR = MustPrefixes("10.244.0.0/16", "fd00:244::/32")

	defaultRoutes = MustPrefixes("0.0.0.0/0", "::/0")
)

// Testbed is a set of hosts on one switch. Testbeds do not see each other. Add hosts
// from one goroutine; all else is safe from many.
type Testbed struct {
	// Switch is also the nodes' default gateway. It silently drops what they route to it.
	Switch *Host
	Nodes  []*Node

	dir               string
	cgroup            cgroup
	hosts             []*Host
	externalHostCount int
	hasIPVS           atomic.Bool
	closed            chan struct{}
}

// New makes a testbed with only its switch. It works only in a sandbox.
func New() (*Testbed, error) {
	if !InSandbox() {
		return nil, errors.New("a testbed needs a sandbox")
	}
	l := &Testbed{closed: make(chan struct{})}
	var err error
	if l.dir, err = os.MkdirTemp(scratchDirectory, ""); err != nil {
		return nil, err
	}
	if l.cgroup, err = cgroup(os.Getenv(sandboxVar)).createChild("lab"); err != nil {
		return nil, err
	}
	if l.Switch, err = l.newHost("switch", Subnet.Numbered(1), nil, 0); err != nil {
		return nil, err
	}
	return l, l.Switch.runInline(
		func() error { return addBridge(switchBridge, 0, l.Switch.IP, Subnet) },
		func() error {
			return netlink.RouteAdd(&netlink.Route{Dst: ipNet(defaultRoutes[IPv6]), Type: unix.RTN_BLACKHOLE})
		},
	)
}

// Close ends the testbed's processes, servers and hosts.
func (l *Testbed) Close() {
	for _, h := range l.hosts {
		h.close()
	}
	close(l.closed)
	_ = os.RemoveAll(l.dir) // what stays ends with the sandbox
}

// AllowForIPVS gives every connection of a host a source port of its own. The kernel lets those to
// different addresses share one, and if they reach one backend, IPVS takes all replies for the newest's.
// Starting a proxy in IPVS mode implies it.
func (l *Testbed) AllowForIPVS() { l.hasIPVS.Store(true) }

// Path returns the path of a scratch file, which every host sees.
func (l *Testbed) Path(name string) string { return filepath.Join(l.dir, name) }

// WriteFile replaces a scratch file in one step.
func (l *Testbed) WriteFile(name string, data []byte) error {
	tempPath := l.Path("." + filepath.Base(name) + ".draft")
	if err := os.WriteFile(tempPath, data, 0o600); err != nil {
		return err
	}
	return os.Rename(tempPath, l.Path(name))
}

// AddExternalHost adds a machine outside the cluster, whose default gateway is a node.
func (l *Testbed) AddExternalHost(name string, via *Node) (*Host, error) {
	l.externalHostCount++
	h, err := l.newHost(name, Subnet.Numbered(100+l.externalHostCount), nil, 0)
	if err != nil {
		return nil, err
	}
	return h, l.connectToSwitch(h, via.IP)
}

func (l *Testbed) connectToSwitch(h *Host, gateway Addrs) error {
	port := fmt.Sprint("port", len(l.hosts))
	err := l.Switch.runInline(func() error {
		_, err := addVethPair(port, len(l.hosts), h, switchBridge)
		return err
	})
	if err != nil {
		return err
	}
	return runSteps(
		func() error { return h.runInline(func() error { return configureLink(uplink, h.IP, Subnet) }) },
		func() error { return h.runInline(func() error { return addRoute(uplink, defaultRoutes, gateway) }) },
		func() error { return l.Switch.waitForLinks(port, switchBridge) },
		func() error { return h.waitForLinks(uplink) },
	)
}

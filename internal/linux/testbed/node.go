//go:build linux

package testbed

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/nft"
)

const (
	// PodBridge is the bridge of a node with bridged pods.
	PodBridge = "cni0"
	// PodLinkPrefix starts the name of the node's end of each pod's veth pair.
	PodLinkPrefix = "veth"

	netnsDir = "/run/netns"
)

// NodeOptions chooses how a node's CNI plugin behaves.
type NodeOptions struct {
	Bridged    bool // pods share a bridge with br_netfilter and hairpin; otherwise each is routed
	Masquerade bool // what pods send out of ClusterCIDR takes the node's address
}

// Node is a host with pods. It has its own /run, with the pods' namespaces in
// /run/netns. If HasCgroups, it also has its own /sys/fs/bpf and its own root at
// /sys/fs/cgroup, below which its pods' sockets and its processes are.
type Node struct {
	*Host
	NodeOptions
	PodCIDR Prefixes
	Gateway Addrs // the node's address among its pods
	Pods    []*Host
}

// CanBridge returns an error if bridged pods' packets would bypass netfilter.
func CanBridge() error {
	if _, err := os.Stat("/proc/sys/net/bridge/bridge-nf-call-iptables"); err != nil {
		return errors.New("the kernel module br_netfilter is not loaded")
	}
	return nil
}

// AddNode adds a node, with routes between its pods and those of the others.
func (l *Testbed) AddNode(name string, options NodeOptions) (*Node, error) {
	number, flags := len(l.Nodes)+1, unix.CLONE_NEWNS
	if HasCgroups() {
		flags |= unix.CLONE_NEWCGROUP
	}
	h, err := l.newHost(name, Subnet.Numbered(10+number), nil, flags)
	if err != nil {
		return nil, err
	}
	cidr := MustPrefixes(fmt.Sprintf("10.244.%d.0/24", number), fmt.Sprintf("fd00:244:%d::/64", number))
	n := &Node{Host: h, NodeOptions: options, PodCIDR: cidr, Gateway: cidr.Numbered(1)}
	if err := n.runInline(mountRun, mountSys, n.startPodNetwork, n.addMasqueradeRules); err != nil {
		return nil, err
	}
	if err := l.connectToSwitch(h, l.Switch.IP); err != nil {
		return nil, err
	}
	for _, other := range l.Nodes {
		if err := errors.Join(n.routeTo(other), other.routeTo(n)); err != nil {
			return nil, err
		}
	}
	l.Nodes = append(l.Nodes, n)
	return n, nil
}

func (n *Node) routeTo(other *Node) error {
	return n.runInline(func() error { return addRoute(uplink, other.PodCIDR, other.IP) })
}

// mountRun gives the node an empty /run, but for the scratch files.
func mountRun() error {
	shared, err := os.Open(scratchDirectory)
	if err != nil {
		return err
	}
	defer shared.Close()
	return runSteps(
		func() error { return mount("tmpfs", "/run") },
		func() error { return os.Mkdir(netnsDir, 0o755) },
		func() error { return os.Mkdir(scratchDirectory, 0o755) },
		func() error {
			return unix.Mount(fmt.Sprint("/proc/self/fd/", shared.Fd()), scratchDirectory, "", unix.MS_BIND, "")
		},
	)
}

// mountSys shows the node its own interfaces, and hides the machine's cgroups and BPF pins.
func mountSys() error {
	_ = unix.Unmount("/sys", unix.MNT_DETACH) // a user namespace can only cover it
	if err := mount("sysfs", "/sys"); err != nil || !HasCgroups() {
		return err
	}
	return errors.Join(mount("cgroup2", "/sys/fs/cgroup"), mount("bpf", "/sys/fs/bpf"))
}

func (n *Node) startPodNetwork() error {
	err := Sysctl(map[string]string{"net.ipv4.ip_forward": "1", "net.ipv6.conf.all.forwarding": "1"})
	if err != nil || !n.Bridged {
		return err
	}
	return runSteps(
		CanBridge,
		func() error {
			return Sysctl(map[string]string{"net.bridge.bridge-nf-call-iptables": "1", "net.bridge.bridge-nf-call-ip6tables": "1"})
		},
		func() error { return addBridge(PodBridge, 1, n.Gateway, n.PodCIDR) },
	)
}

func (n *Node) addMasqueradeRules() error {
	if !n.Masquerade {
		return nil
	}
	const afterProxies = 110
	var tx nft.Tx
	for f, family := range []nft.Family{IPv4: nft.IP, IPv6: nft.IP6} {
		table := nft.Table{Family: family, Name: "cni"}
		tx.AddTable(table)
		tx.AddNATChain(nft.Chain{Table: table, Name: "egress"}, nft.Postrouting, afterProxies,
			nft.All(family.Dest().Within(ClusterCIDR[f]), nft.Return()),
			nft.All(family.Source().Within(n.PodCIDR[f]), nft.Masquerade()))
	}
	var conn nft.Conn
	defer conn.Close()
	return conn.Commit(&tx)
}

// AddPod adds a pod to the node.
func (n *Node) AddPod(name string) (*Host, error) {
	number := len(n.Pods) + 1
	pod, err := n.bed.newHost(name, n.PodCIDR.Numbered(1+number), n.Host, 0)
	if err != nil {
		return nil, err
	}
	pod.Node, n.Pods = n, append(n.Pods, pod)
	connect := n.routePod
	if n.Bridged {
		connect = n.bridgePod
	}
	link := fmt.Sprint(PodLinkPrefix, number)
	return pod, runSteps(
		func() error { return connect(pod, link, number) },
		func() error {
			return pod.runInline(pod.publishNamespace, func() error { return addRoute(uplink, defaultRoutes, n.Gateway) })
		},
		func() error { return pod.waitForLinks(uplink) },
	)
}

func (n *Node) bridgePod(pod *Host, link string, number int) error {
	return runSteps(
		func() error {
			return n.runInline(func() error {
				veth, err := addVethPair(link, number, pod, PodBridge)
				if err != nil {
					return err
				}
				return netlink.LinkSetHairpin(veth, true)
			})
		},
		func() error { return pod.runInline(func() error { return configureLink(uplink, pod.IP, n.PodCIDR) }) },
		func() error { return n.waitForLinks(link, PodBridge) },
	)
}

func (n *Node) routePod(pod *Host, link string, number int) error {
	// Each end has one address of its own and a route to the other's.
	end := func(h *Host, link string, own, peer Addrs) error {
		return h.runInline(
			func() error { return configureLink(link, own, own.toHostPrefixes()) },
			func() error { return addRoute(link, peer.toHostPrefixes(), Addrs{}) },
		)
	}
	return runSteps(
		func() error {
			return n.runInline(func() error {
				_, err := addVethPair(link, number, pod, "")
				return err
			})
		},
		func() error { return end(pod, uplink, pod.IP, n.Gateway) },
		func() error { return end(n.Host, link, n.Gateway, pod.IP) },
		func() error { return n.waitForLinks(link) },
	)
}

// publishNamespace runs inside a pod, and names its namespace as a container runtime does.
func (h *Host) publishNamespace() error {
	path := filepath.Join(netnsDir, h.Name)
	if err := os.WriteFile(path, nil, 0o444); err != nil {
		return err
	}
	return unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, "")
}

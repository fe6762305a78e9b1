//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"sluice/internal/linux/testbed"
)

// traffic is the left side of an expectation: CLIENTS -> TARGETS [OPTION...].
type traffic struct {
	clients []*testbed.Host
	targets []testbed.Target
	idle    time.Duration // before each request
	retry   bool
}

func (w *testEnv) parseTraffic(words []string) (t traffic, err error) {
	if len(words) < 3 || words[1] != "->" {
		return t, errors.New("expected CLIENTS -> TARGETS")
	}
	for name := range strings.SplitSeq(words[0], ",") {
		client, err := findByName("host", w.hosts, name)
		if err != nil {
			return t, err
		}
		t.clients = append(t.clients, client)
	}
	for word := range strings.SplitSeq(words[2], ",") {
		addrs, port, err := w.parseTarget(word)
		if err != nil {
			return t, err
		}
		for _, addr := range addrs {
			for _, protocol := range w.protocols {
				t.targets = append(t.targets, testbed.To(protocol, addr, port))
			}
		}
	}
	for _, option := range words[3:] {
		if err := t.setOption(option); err != nil {
			return t, err
		}
	}
	if len(t.targets) == 0 {
		return t, errors.New("the options leave no target")
	}
	return t, nil
}

func (t *traffic) setOption(option string) (err error) {
	protocol, isProtocol := parseProtocol(option)
	idle, isIdle := strings.CutPrefix(option, "idle=")
	from, isFrom := strings.CutPrefix(option, "port=")
	switch {
	case isProtocol:
		t.targets = slices.DeleteFunc(t.targets, func(to testbed.Target) bool { return to.Protocol != protocol })
	case option == "ipv4", option == "ipv6":
		t.targets = slices.DeleteFunc(t.targets, func(to testbed.Target) bool { return to.Addr.Addr().Is4() != (option == "ipv4") })
	case isIdle:
		t.idle, err = time.ParseDuration(idle)
	case isFrom:
		var port uint64
		port, err = strconv.ParseUint(from, 10, 16)
		for i := range t.targets {
			t.targets[i].From = uint16(port)
		}
	case option == "retry":
		t.retry = true
	default:
		err = fmt.Errorf("unknown option %q", option)
	}
	return err
}

func (w *testEnv) parseTarget(word string) (addrs []netip.Addr, port uint16, err error) {
	if literal, err := netip.ParseAddrPort(word); err == nil {
		return []netip.Addr{literal.Addr()}, literal.Port(), nil
	}
	if service, where, isNodePort := strings.Cut(word, "@"); isNodePort {
		addrs, err = w.nodeAddrs(where)
		return addrs, uint16(nodePortBase + w.objects.getServiceNumber(service)), err
	}
	port = servicePort
	word, digits, hasPort := strings.Cut(word, ":")
	if hasPort {
		number, err := strconv.ParseUint(digits, 10, 16)
		if err != nil {
			return nil, 0, err
		}
		port = uint16(number)
	}
	service, kind, _ := strings.Cut(word, ".")
	among, err := findByName("kind of frontend", map[string]testbed.Prefixes{"": clusterIPs, "external": externalIPs, "lb": balancerIPs}, kind)
	if err != nil {
		return nil, 0, err
	}
	both := among.Numbered(w.objects.getServiceNumber(service))
	return both[:], port, nil
}

func (w *testEnv) nodeAddrs(where string) ([]netip.Addr, error) {
	if literal, err := netip.ParseAddr(where); err == nil {
		return []netip.Addr{literal}, nil
	}
	name, isGateway := strings.CutSuffix(where, ".gateway")
	node, err := findByName("node", w.nodes, name)
	switch {
	case err != nil:
		return nil, err
	case isGateway:
		return node.Gateway[:], nil
	}
	return node.IP[:], nil
}

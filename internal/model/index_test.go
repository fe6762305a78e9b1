package model

import (
	"net/netip"
	"testing"

	"sluice/internal/netutil"
)

func TestLookupPrefersExactKeyToNodePort(t *testing.T) {
	newKey := func(addr string) netutil.Key {
		return netutil.Key{Addr: netip.MustParseAddr(addr), Port: 30080, Protocol: netutil.TCP}
	}
	nodePort, externalIP := &Frontend{Key: newKey("0.0.0.0")}, &Frontend{Key: newKey("192.0.2.2")}
	index := NewIndex()
	index.SetFrontend(nodePort.Key, nodePort)
	index.SetFrontend(externalIP.Key, externalIP)
	for _, addr := range []string{"192.0.2.1", "192.0.2.2", "2001:db8::1"} {
		index.NodePortAddrs[netip.MustParseAddr(addr)] = struct{}{}
	}
	index.NodePortRanges = PrefixSet{netip.MustParsePrefix("198.51.100.0/24")}
	for addr, expected := range map[string]*Frontend{
		"192.0.2.1": nodePort, "198.51.100.7": nodePort, "192.0.2.2": externalIP, "192.0.2.3": nil, "2001:db8::1": nil,
	} {
		if actual := index.Lookup(newKey(addr)); actual != expected {
			t.Errorf("Lookup(%s) = %v, expected %v", addr, actual, expected)
		}
	}
	index.SetFrontend(externalIP.Key, nil)
	if index.Lookup(externalIP.Key) != nodePort {
		t.Error("a deleted frontend still shadows the NodePort")
	}
}

//go:build linux

package scenario

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/cilium/ebpf"

	"sluice/internal/linux/testbed"
)

var socketTableInfo = regexp.MustCompile(fmt.Sprintf(`(?s)map_type:\t%d\nkey_size:\t24\nvalue_size:\t24\n.*map_id:\t(\d+)`, ebpf.Hash))

// openSocketTable returns the table of ebpf mode's socket layer, or nil in another mode.
// Maps belong to no namespace, so it is found by the process's file descriptors.
func openSocketTable(proxy *testbed.Process) (*ebpf.Map, error) {
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", proxy.PID()))
	for _, path := range paths {
		info, _ := os.ReadFile(path) // it may have been closed since
		if match := socketTableInfo.FindSubmatch(info); match != nil {
			id, _ := strconv.Atoi(string(match[1]))
			return ebpf.NewMapFromID(ebpf.MapID(id))
		}
	}
	return nil, err
}

// bpfFacts reads that table as bytes, with none of the data plane's code. The layout is in its maps.h.
func bpfFacts(proxy *testbed.Process) (facts []string, _ error) {
	table, err := openSocketTable(proxy)
	if table == nil {
		return nil, err
	}
	defer table.Close()
	var key, value [24]byte
	entries := table.Iterate()
	for entries.Next(&key, &value) {
		// The order of backends depends on earlier changes, so indices and values are separate facts.
		frontend := fmt.Sprintf("bpf %s port %x", netip.AddrFrom16([16]byte(key[:])).Unmap(), key[20:22])
		facts = append(facts, fmt.Sprintf("%s has index %x", frontend, key[16:20]), fmt.Sprintf("%s has value %x", frontend, value))
	}
	return facts, entries.Err()
}

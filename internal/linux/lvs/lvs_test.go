//go:build linux

package lvs

import (
	"io/fs"
	"slices"
	"testing"

	"github.com/cloudflare/ipvs"
)

func TestListUntilStableHandlesMissedAndRepeatedServers(t *testing.T) {
	for name, c := range map[string]struct {
		lists    [][]uint16 // of ports
		expected []uint16
	}{
		"none":        {[][]uint16{nil}, nil},
		"steady":      {[][]uint16{{1, 2}, {1, 2}}, []uint16{1, 2}},
		"repeated":    {[][]uint16{{1, 2, 2}, {1, 1, 2}}, []uint16{1, 2}},
		"missed":      {[][]uint16{{1, 3}, {1, 2}, {1, 2, 3}}, []uint16{1, 3, 2}},
		"ever longer": {[][]uint16{{1}, {2}, {3}, {4}, {5}}, []uint16{1, 2, 3, 4, 5}},
	} {
		t.Run(name, func(t *testing.T) {
			all, err := listUntilStable(func() (servers []ipvs.ServiceExtended, _ error) {
				for _, port := range c.lists[0] {
					servers = append(servers, ipvs.ServiceExtended{Service: ipvs.Service{Port: port}})
				}
				c.lists = c.lists[1:]
				if servers == nil {
					return nil, fs.ErrNotExist
				}
				return servers, nil
			})
			var got []uint16
			for _, server := range all {
				got = append(got, server.Port)
			}
			if err != nil || !slices.Equal(got, c.expected) || len(c.lists) > 0 {
				t.Errorf("got %v, %v, with %d lists unread; expected %v", got, err, len(c.lists), c.expected)
			}
		})
	}
}

//go:build linux

package nftables

import (
	"context"
	"fmt"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
)

// TableUsage reports each affinity map that has overflowed. It does not count
// their elements, since the kernel takes seconds to list a full one.
func (d *DataPlane) TableUsage(context.Context) (usages []dataplane.TableUsage, _ error) {
	counters := d.counters.Load()
	if counters == nil {
		return nil, nil
	}
	var conn nft.Conn
	defer conn.Close()
	for _, set := range counters.overflowSets {
		usage := dataplane.TableUsage{
			Name: fmt.Sprint(getIPFamily(set.Table.Family), " affinity"), Limit: maxAffinityEntries,
			Effect: "new clients are served without session affinity",
		}
		if err := conn.Entries(set, func(e nft.Entry) { usage.Overflows = e.Packets() }); err != nil {
			return nil, err
		}
		if usage.Overflows > 0 {
			usages = append(usages, usage)
		}
	}
	return usages, nil
}

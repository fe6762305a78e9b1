//go:build linux

package ipvs

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"sluice/internal/dataplane"
	"sluice/internal/linux/ipset"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

// counterOwners maps virtual servers and entry chains to their frontends' keys, for the goroutine that calls ReadCounters.
type counterOwners struct {
	mu      sync.Mutex
	servers map[netutil.Key]netutil.Key
	chains  map[string]chainOwner
}

type chainOwner struct {
	tool     xtables.Tool
	frontend netutil.Key
}

func (o *counterOwners) set(server, frontend netutil.Key) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.servers == nil {
		o.servers = map[netutil.Key]netutil.Key{}
	}
	o.servers[server] = frontend
}

func (o *counterOwners) delete(server netutil.Key) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.servers, server)
}

func (o *counterOwners) get(server netutil.Key) (frontend netutil.Key, found bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	frontend, found = o.servers[server]
	return frontend, found
}

func (o *counterOwners) setChain(chain string, owner chainOwner) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.chains == nil {
		o.chains = map[string]chainOwner{}
	}
	o.chains[chain] = owner
}

func (o *counterOwners) deleteChain(chain string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.chains, chain)
}

func (o *counterOwners) cloneChains() map[string]chainOwner {
	o.mu.Lock()
	defer o.mu.Unlock()
	return maps.Clone(o.chains)
}

// frontendCounts sums counters by frontend.
type frontendCounts map[netutil.Key]dataplane.Count

func (c frontendCounts) add(count dataplane.Count) {
	if sum := c[count.Key]; count != (dataplane.Count{Key: count.Key}) {
		count.Connections, count.Rejections, count.Drops = count.Connections+sum.Connections, count.Rejections+sum.Rejections, count.Drops+sum.Drops
		c[count.Key] = count
	}
}

// ReadCounters counts by frontend, since the count of a backend goes with it. The kernel sums its counters every two seconds.
func (d *DataPlane) ReadCounters(context.Context) (dataplane.Counters, error) {
	counts := frontendCounts{}
	err := errors.Join(d.readServerCounters(counts), d.readChainCounters(counts))
	return dataplane.Counters{Counts: slices.Collect(maps.Values(counts))}, err
}

func (d *DataPlane) readServerCounters(counts frontendCounts) error {
	var table lvs.Conn
	var sets ipset.Conn
	defer table.Close()
	defer sets.Close()
	servers, err := table.Servers()
	var hasServers [netutil.NumFamilies]bool
	for _, server := range servers {
		if frontend, found := d.owners.get(lvs.KeyOf(server.Service)); found {
			counts.add(dataplane.Count{Key: frontend, Connections: server.Stats64.Connections})
			hasServers[frontend.Family()] = true
		}
	}
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		if !hasServers[family] {
			continue
		}
		err = errors.Join(err, sets.List(owned.set(family), func(e ipset.Entry, packets uint64) {
			if frontend, found := d.owners.get(e.Key); found {
				counts.add(dataplane.Count{Key: frontend, Rejections: packets})
			}
		}), sets.List(dropCounters.set(family), func(e ipset.Entry, packets uint64) {
			if frontend, found := d.owners.get(e.Key); found {
				counts.add(dataplane.Count{Key: frontend, Drops: packets})
			}
		}))
	}
	return err
}

func (d *DataPlane) readChainCounters(counts frontendCounts) error {
	owners, chainsByTool := d.owners.cloneChains(), map[xtables.Tool][]string{}
	for chain, owner := range owners {
		hash := strings.TrimPrefix(chain, kindEntry)
		chainsByTool[owner.tool] = append(chainsByTool[owner.tool], chain, kindSources+hash, kindVerdicts+hash)
	}
	packets := map[string]uint64{} // by comment
	for tool, chains := range chainsByTool {
		counters, err := tool.Counters(xtables.NAT, chains...)
		if err != nil {
			return err
		}
		for _, counter := range counters {
			packets[counter.Comment] += counter.Packets
		}
	}
	for chain, owner := range owners {
		admitted, rejected := packets[chain+admittedSuffix], packets[chain+rejectedSuffix]
		counts.add(dataplane.Count{
			Key: owner.frontend, Connections: admitted - min(admitted, rejected), Rejections: rejected, Drops: packets[chain+droppedSuffix],
		})
	}
	return nil
}

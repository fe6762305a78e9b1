package planner

import (
	"cmp"
	"maps"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// rangeGroup holds the claims on port ranges of one address and protocol. Each port goes to
// the claim with the highest precedence, so a claim may be served in several parts, or in none.
type rangeGroup struct {
	claims map[*model.Frontend]rangeOutcome
	parts  []*model.Frontend // those in the plan, sorted and disjoint
}

type rangeOutcome struct {
	parts  []*model.Frontend
	winner *model.Frontend // a part of another claim that overlaps this one, or nil
}

// modifyRangeGroup returns the group of a range's key, which the next flushDelta resolves.
func (c *claims) modifyRangeGroup(key netutil.Key) *rangeGroup {
	key = key.WithoutPorts()
	if c.rangeGroups[key] == nil {
		c.rangeGroups[key] = &rangeGroup{claims: map[*model.Frontend]rangeOutcome{}}
	}
	c.modifiedRangeGroups[key] = struct{}{}
	return c.rangeGroups[key]
}

func (c *claims) removeRange(f *model.Frontend) {
	group := c.modifyRangeGroup(f.Key)
	c.setRangeOutcome(group, f, rangeOutcome{})
	delete(group.claims, f)
}

func (c *claims) setRangeOutcome(group *rangeGroup, f *model.Frontend, outcome rangeOutcome) {
	if increment := boolToInt(outcome.winner != nil) - boolToInt(group.claims[f].winner != nil); increment != 0 {
		c.addLostCount(f.Owner.Service, increment)
		c.lostRangeCount += increment
	}
	group.claims[f] = outcome
}

func (c *claims) resolveRangeGroups() {
	for key := range c.modifiedRangeGroups {
		group := c.rangeGroups[key]
		for _, part := range group.parts {
			c.setHolder(part.Key, nil)
		}
		group.parts = nil
		for _, f := range slices.SortedFunc(maps.Keys(group.claims), comparePrecedence) {
			c.setRangeOutcome(group, f, group.takeFreePorts(f))
		}
		for _, part := range group.parts {
			c.setHolder(part.Key, part)
		}
		if len(group.claims) == 0 {
			delete(c.rangeGroups, key)
		}
		delete(c.modifiedRangeGroups, key)
	}
}

// takeFreePorts adds the parts of f that no earlier claim has.
func (g *rangeGroup) takeFreePorts(f *model.Frontend) (outcome rangeOutcome) {
	findFrom := func(port uint16) int {
		index, _ := slices.BinarySearchFunc(g.parts, port, func(part *model.Frontend, port uint16) int { return cmp.Compare(part.LastPort, port) })
		return index
	}
	var taken []netutil.PortRange
	for _, other := range g.parts[findFrom(f.Port):] {
		if other.Port > f.LastPort {
			break
		}
		taken, outcome.winner = append(taken, other.GetPorts()), cmp.Or(outcome.winner, other)
	}
	for _, ports := range f.GetPorts().Subtract(taken) {
		part := f
		if outcome.winner != nil {
			part = new(*f)
			part.Key = netutil.NewRangeKey(f.Addr, ports, f.Protocol)
		}
		outcome.parts, g.parts = append(outcome.parts, part), slices.Insert(g.parts, findFrom(ports.First), part)
	}
	return outcome
}

// appendClaims appends what has become of f: itself, and the remaining parts of a range that has lost some ports.
func (c *claims) appendClaims(list []Claim, f *model.Frontend) []Claim {
	list = append(list, Claim{f, c.getWinner(f)})
	if f.IsRange() && c.getWinner(f) != f {
		for _, part := range c.rangeGroups[f.WithoutPorts()].claims[f].parts {
			list = append(list, Claim{part, part})
		}
	}
	return list
}

// getWinner returns f if it has all its ports, and otherwise a frontend that has one of them.
func (c *claims) getWinner(f *model.Frontend) *model.Frontend {
	if f.IsRange() {
		return cmp.Or(c.rangeGroups[f.WithoutPorts()].claims[f].winner, f)
	}
	return c.holders[f.Key]
}

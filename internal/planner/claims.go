package planner

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Conflict summarizes the frontends that one Service asked for and did not get.
type Conflict struct {
	Key           netutil.Key // of the first such frontend
	Winner, Loser model.PortName
	Count         int // of all such frontends
}

func (c Conflict) String() string {
	text := fmt.Sprintf("%s of Service %s is not served: Service %s holds it", c.Key, c.Loser, c.Winner)
	if c.Key.IsRange() {
		text = fmt.Sprintf("%s of Service %s is not served where it overlaps a range of Service %s", c.Key, c.Loser, c.Winner)
	}
	if c.Count > 1 {
		text += fmt.Sprintf(" (%d of its frontends conflict with other Services)", c.Count)
	}
	return text
}

// comparePrecedence orders the claims on one key. It uses only what is equal on every node.
func comparePrecedence(a, b *model.Frontend) int {
	return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Created, b.Created),
		a.Owner.Service.Compare(b.Owner.Service), cmp.Compare(a.Owner.Port, b.Owner.Port))
}

// claims assigns each key to the frontend with the highest precedence. Adding or removing a claim takes constant time.
type claims struct {
	holders map[netutil.Key]*model.Frontend
	losers  map[netutil.Key]map[*model.Frontend]struct{}
	// previous has, for each key modified since the last flushDelta, its holder at that time.
	previous map[netutil.Key]*model.Frontend

	rangeGroups         map[netutil.Key]*rangeGroup // by Key.WithoutPorts
	modifiedRangeGroups map[netutil.Key]struct{}
	lostRangeCount      int

	lostCounts map[model.Name]int // how many of each Service's frontends have lost a port
	// previousLostCounts has the value at the last flushDelta, for each Service whose count was modified.
	previousLostCounts map[model.Name]int
}

func newClaims() claims {
	return claims{
		holders: map[netutil.Key]*model.Frontend{}, losers: map[netutil.Key]map[*model.Frontend]struct{}{}, previous: map[netutil.Key]*model.Frontend{},
		rangeGroups: map[netutil.Key]*rangeGroup{}, modifiedRangeGroups: map[netutil.Key]struct{}{},
		lostCounts: map[model.Name]int{}, previousLostCounts: map[model.Name]int{},
	}
}

func (c *claims) getHolder(key netutil.Key) *model.Frontend { return c.holders[key] }

// setHolder removes the holder of key if f is nil.
func (c *claims) setHolder(key netutil.Key, f *model.Frontend) {
	if _, modified := c.previous[key]; !modified {
		c.previous[key] = c.holders[key]
	}
	c.holders[key] = f
	if f == nil {
		delete(c.holders, key)
	}
}

func (c *claims) addLoser(f *model.Frontend) {
	if c.losers[f.Key] == nil {
		c.losers[f.Key] = map[*model.Frontend]struct{}{}
	}
	c.losers[f.Key][f] = struct{}{}
	c.addLostCount(f.Owner.Service, +1)
}

func (c *claims) removeLoser(f *model.Frontend) {
	delete(c.losers[f.Key], f)
	if len(c.losers[f.Key]) == 0 {
		delete(c.losers, f.Key)
	}
	c.addLostCount(f.Owner.Service, -1)
}

func (c *claims) addLostCount(service model.Name, increment int) {
	if _, modified := c.previousLostCounts[service]; !modified {
		c.previousLostCounts[service] = c.lostCounts[service]
	}
	c.lostCounts[service] += increment
	if c.lostCounts[service] == 0 {
		delete(c.lostCounts, service)
	}
}

func (c *claims) add(f *model.Frontend) {
	switch holder := c.holders[f.Key]; {
	case f.IsRange():
		c.modifyRangeGroup(f.Key).claims[f] = rangeOutcome{}
	case holder == nil && c.losers[f.Key] == nil:
		c.setHolder(f.Key, f)
	case holder != nil && comparePrecedence(f, holder) < 0:
		c.addLoser(holder)
		c.setHolder(f.Key, f)
	default: // if the key has no holder, flushDelta selects one
		c.addLoser(f)
	}
}

func (c *claims) remove(f *model.Frontend) {
	switch {
	case f.IsRange():
		c.removeRange(f)
	case c.holders[f.Key] == f:
		c.setHolder(f.Key, nil)
	default:
		c.removeLoser(f)
	}
}

// replace withdraws a Service's previous claims and adds its current ones.
// Where an element of current equals that of previous, it is overwritten with that pointer.
func (c *claims) replace(previous, current []*model.Frontend) {
	for i, old := range previous {
		switch {
		case i >= len(current):
			c.remove(old)
		case *old == *current[i]:
			current[i] = old
		case old.Key == current[i].Key && comparePrecedence(old, current[i]) == 0 && c.holders[old.Key] == old && !old.IsRange():
			c.setHolder(old.Key, current[i])
		default:
			c.remove(old)
			c.add(current[i])
		}
	}
	for _, f := range current[min(len(previous), len(current)):] {
		c.add(f)
	}
}

// isUnchanged is Equal for the planner's own frontends, whose rules are interned.
func isUnchanged(a, b *model.Frontend) bool {
	return a == b || a != nil && b != nil && a.Kind == b.Kind && a.ForwardingRule == b.ForwardingRule
}

// flushDelta returns the keys whose frontend has changed, and the Services that lose more frontends than before.
func (c *claims) flushDelta() (changes []model.FrontendChange, newLosers []model.Name) {
	c.resolveRangeGroups()
	changes = make([]model.FrontendChange, 0, len(c.previous))
	for key, old := range c.previous {
		holder := c.holders[key]
		if holder == nil && c.losers[key] != nil {
			holder = slices.MinFunc(slices.Collect(maps.Keys(c.losers[key])), comparePrecedence)
			c.removeLoser(holder)
			c.holders[key] = holder
		}
		if !isUnchanged(old, holder) {
			changes = append(changes, model.FrontendChange{Old: old, New: holder})
		}
	}
	for service, previousCount := range c.previousLostCounts {
		if c.lostCounts[service] > previousCount {
			newLosers = append(newLosers, service)
		}
	}
	// A cleared map keeps its capacity, and iterating it would stay slow.
	c.previous, c.previousLostCounts = map[netutil.Key]*model.Frontend{}, map[model.Name]int{}
	return changes, newLosers
}

// describeConflict takes the frontends of a Service that has lost at least one.
func (c *claims) describeConflict(frontends []*model.Frontend) Conflict {
	lost := frontends[slices.IndexFunc(frontends, func(f *model.Frontend) bool { return c.getWinner(f) != f })]
	return Conflict{lost.Key, c.getWinner(lost).Owner, lost.Owner, c.lostCounts[lost.Owner.Service]}
}

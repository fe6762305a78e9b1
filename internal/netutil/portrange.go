package netutil

import "fmt"

// PortRange includes both of its ends.
type PortRange struct{ First, Last uint16 }

func (r PortRange) String() string { return fmt.Sprintf("%d-%d", r.First, r.Last) }

// Contains reports whether port is in the range.
func (r PortRange) Contains(port uint16) bool { return r.First <= port && port <= r.Last }

// Overlaps reports whether two ranges have a port in common.
func (r PortRange) Overlaps(other PortRange) bool {
	return r.First <= other.Last && other.First <= r.Last
}

// Subtract returns the parts of the range that none of excluded has. excluded is sorted by First.
func (r PortRange) Subtract(excluded []PortRange) (parts []PortRange) {
	for _, other := range excluded {
		if !r.Overlaps(other) {
			continue
		}
		if other.First > r.First {
			parts = append(parts, PortRange{r.First, other.First - 1})
		}
		if other.Last >= r.Last {
			return parts
		}
		r.First = other.Last + 1
	}
	return append(parts, r)
}

// Package inventory counts what Sluice has stored in the kernel, so that `sluice uninstall` can say what it removed.
package inventory

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"sluice/internal/english"
)

// Inventory counts kernel objects by kind. A count of 0 is left out.
type Inventory map[kind]int

// kind describes some objects, as a noun in the singular and the words that follow it.
type kind struct{ noun, qualifier string }

// ListRemoved describes the objects that i has and after lacks, sorted by kind.
func (i Inventory) ListRemoved(after Inventory) (removed []string) {
	compare := func(a, b kind) int { return cmp.Or(cmp.Compare(a.noun, b.noun), cmp.Compare(a.qualifier, b.qualifier)) }
	for _, k := range slices.SortedFunc(maps.Keys(i), compare) {
		if count := i[k] - after[k]; count > 0 {
			removed = append(removed, strings.TrimSpace(english.FormatCount(count, k.noun)+" "+k.qualifier))
		}
	}
	return removed
}

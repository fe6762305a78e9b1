// Package english has the grammar that the commands' output needs.
package english

import "fmt"

// FormatCount writes a count with its noun, which takes an s in the plural.
func FormatCount(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

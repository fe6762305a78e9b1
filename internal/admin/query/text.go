package query

import (
	"fmt"
	"strings"

	"sluice/internal/netutil"
)

// maxListedItems bounds the ports, addresses or ranges in one sentence.
const maxListedItems = 20

func describePort(name string, number uint16, protocol netutil.Protocol) string {
	return fmt.Sprintf("%q (%d/%s)", name, number, protocol)
}

// joinTruncated is joinWords for at most maxListedItems words.
func joinTruncated(words []string) string { return joinFirst(words, maxListedItems) }

// joinFirst joins up to limit words, and counts the rest.
func joinFirst(words []string, limit int) string {
	if len(words) > limit {
		return fmt.Sprintf("%s and %d more", strings.Join(words[:limit], ", "), len(words)-limit)
	}
	return joinWords(words)
}

// joinWords joins words as a sentence does.
func joinWords(words []string) string {
	if last := len(words) - 1; last > 0 {
		return strings.Join(words[:last], ", ") + " and " + words[last]
	}
	return strings.Join(words, "")
}

// describeBackendCount describes count of the total backends.
func describeBackendCount(count, total int) string {
	switch {
	case total == 1:
		return "its only backend"
	case count == total:
		return fmt.Sprintf("all %d backends", total)
	}
	return fmt.Sprintf("%d of %d backends", count, total)
}

func formatAll[T fmt.Stringer](values []T) []string {
	formatted := make([]string, len(values))
	for i, value := range values {
		formatted[i] = value.String()
	}
	return formatted
}

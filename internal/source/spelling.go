package source

import "strings"

// maxComparedLength bounds the cost of comparing a user's text.
const maxComparedLength = 80

// FindNearest returns the first of choices that has the smallest edit distance to typed, or "" if there is none.
func FindNearest(typed string, choices []string) (nearest string) {
	smallest := -1
	for _, choice := range choices {
		if distance := ComputeEditDistance(typed, choice); smallest < 0 || distance < smallest {
			nearest, smallest = choice, distance
		}
	}
	return nearest
}

// ComputeEditDistance counts the insertions, deletions, changes and swaps that turn a into b, without regard to case.
func ComputeEditDistance(a, b string) int {
	a, b = strings.ToLower(a[:min(len(a), maxComparedLength)]), strings.ToLower(b[:min(len(b), maxComparedLength)])
	distances := make([][]int, len(a)+1) // between the prefixes of each length
	for i := range distances {
		distances[i] = make([]int, len(b)+1)
		for j := range distances[i] {
			switch {
			case i == 0 || j == 0:
				distances[i][j] = i + j
			case a[i-1] == b[j-1]:
				distances[i][j] = distances[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				distances[i][j] = 1 + min(distances[i-2][j-2], distances[i-1][j], distances[i][j-1])
			default:
				distances[i][j] = 1 + min(distances[i-1][j-1], distances[i-1][j], distances[i][j-1])
			}
		}
	}
	return distances[len(a)][len(b)]
}

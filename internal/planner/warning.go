package planner

import (
	"fmt"
	"slices"

	"sluice/internal/model"
)

// Warning reports a part of a Service that is ignored.
type Warning struct {
	Service model.Name
	Reason  string // a word, for an event
	Message string
	key     string // identifies it from one version of the Service to the next, while counts in Message change
}

// maxWarnings bounds the events about single fields that one Service causes, since every node posts each.
const maxWarnings = 10

// warningList collects the warnings of one Service.
type warningList struct {
	service model.Name
	items   []Warning
}

func (l *warningList) add(reason, format string, args ...any) {
	if len(l.items) < maxWarnings {
		message := fmt.Sprintf(format, args...)
		l.addSummary(reason, message, message)
	}
}

// addSummary is exempt from maxWarnings. It is for the few warnings that concern the whole Service.
func (l *warningList) addSummary(reason, key, message string) {
	l.items = append(l.items, Warning{l.service, reason, message, key})
}

func (w Warning) isIn(warnings []Warning) bool {
	return slices.ContainsFunc(warnings, func(other Warning) bool { return other.key == w.key })
}

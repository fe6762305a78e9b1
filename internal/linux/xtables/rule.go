//go:build linux

package xtables

import (
	"fmt"
	"regexp"
	"strings"
)

// Rule is a rule's matches and target as iptables-save prints them, without "-A CHAIN".
type Rule string

// Rulef formats a rule.
func Rulef(format string, args ...any) Rule { return Rule(fmt.Sprintf(format, args...)) }

// maxCommentLength is the longest comment that every back end stores.
const maxCommentLength = 250

// Comment returns the match that attaches text to a rule. Whatever could end
// the argument or the line, or upset a terminal, becomes an underscore.
func Comment(text string) Rule {
	safe := strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' || strings.ContainsRune(`"'\`, r) {
			return '_'
		}
		return r
	}, text)
	// iptables-restore takes an argument that starts with a dash for an option, even in quotes.
	if safe == "" || safe[0] == '-' {
		safe = "_" + safe
	}
	return Rule(`-m comment --comment "` + safe[:min(len(safe), maxCommentLength)] + `"`)
}

var wordPattern = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)

// split returns a rule's target, and whether any match but a comment comes before it.
func (r Rule) split() (target string, conditional bool) {
	words := wordPattern.FindAllString(string(r), -1)
	for i := 0; i+1 < len(words); i++ {
		switch {
		case words[i] == "-j" || words[i] == "-g":
			return words[i+1], conditional
		case words[i] == "--comment" || words[i] == "-m" && words[i+1] == "comment":
			i++
		default:
			conditional = true
		}
	}
	return "", conditional
}

// Target returns the chain or verdict that the rule jumps to, if any.
func (r Rule) Target() string {
	target, _ := r.split()
	return target
}

// RefusesAll reports whether the rule drops or rejects every packet that reaches it.
func (r Rule) RefusesAll() bool {
	target, conditional := r.split()
	return !conditional && (target == "DROP" || target == "REJECT")
}

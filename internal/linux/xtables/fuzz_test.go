//go:build linux

package xtables

import (
	"reflect"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

func FuzzSavedRulesReadTheSameInPieces(f *testing.F) {
	f.Add("*filter\n:INPUT DROP [0:0]\n:OWN - [0:0]\n-A INPUT -m comment --comment \"a \\\" -j b\" -j OWN\n-A OWN -g X\nCOMMIT\n", uint(30))
	f.Add("-P INPUT ACCEPT\n-N OWN\n-A OWN -j\n-A", uint(3))
	f.Fuzz(func(t *testing.T, text string, cut uint) {
		read := func(pieces ...string) Chains {
			p := parser{chains: Chains{}, withRules: func(string) bool { return true }}
			for _, piece := range pieces {
				_, _ = p.Write([]byte(piece))
			}
			return p.chains
		}
		cut %= uint(len(text) + 1)
		whole, pieces := read(text), read(text[:cut], text[cut:])
		if !reflect.DeepEqual(whole, pieces) {
			t.Errorf("whole %v, in pieces %v", whole, pieces)
		}
		for target := range whole.Targets() {
			if !strings.Contains(text, target) {
				t.Errorf("a rule jumps to %q", target)
			}
		}
	})
}

func FuzzACommentStaysAComment(f *testing.F) {
	for _, text := range []string{"default/web:http", `" -j ACCEPT #`, "a\nCOMMIT", `\`, "-j", "", strings.Repeat("é", 300)} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if rule := Comment(text) + " -j DROP"; !rule.RefusesAll() || strings.ContainsAny(string(rule), "\n\r\x00") || strings.Count(string(rule), `"`) != 2 {
			t.Errorf("%q", rule)
		}
	})
}

func FuzzCounterOfARule(f *testing.F) {
	match := nfnetlink.Attrs{}.Text(unix.NFTA_MATCH_NAME, "comment").Text(unix.NFTA_MATCH_INFO, "web")
	expression := nfnetlink.Attrs{}.Text(unix.NFTA_EXPR_NAME, "match").Nested(unix.NFTA_EXPR_DATA, match)
	f.Add([]byte(nfnetlink.Attrs{}.Nested(unix.NFTA_RULE_EXPRESSIONS, nfnetlink.Attrs{}.Nested(unix.NFTA_LIST_ELEM, expression))))
	f.Fuzz(func(t *testing.T, rule []byte) {
		if c := parseNFTCounter(rule); !strings.Contains(string(rule), c.Comment) {
			t.Errorf("the comment %q is not in the rule", c.Comment)
		}
	})
}

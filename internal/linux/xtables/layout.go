//go:build linux

package xtables

import (
	"context"
	"fmt"
	"slices"
)

// Layout is a few fixed chains that one table should have.
type Layout struct {
	Table  Table
	Chains []OwnChain
}

// OwnChain is a user-defined chain, with the jumps that lead to it from built-in ones.
// Rules are spelled as iptables-save prints them, so that they can be compared.
type OwnChain struct {
	Name     string
	Rules    []Rule
	AnyRules bool // the chain must exist, and its rules are written elsewhere
	Hooks    []Hook
}

// Names returns the layout's chains, and the built-in ones that lead to them.
func (l Layout) Names() (names []string) {
	for _, c := range l.Chains {
		names = append(names, c.Name)
		for _, hook := range c.Hooks {
			if !slices.Contains(names, hook.From) {
				names = append(names, hook.From)
			}
		}
	}
	return names
}

// Ensure adds to a script whatever the chains that were found lack, and describes each difference.
func (l Layout) Ensure(found Chains, script *Script) (differences []string) {
	section, updated := script.Table(l.Table), map[string][]Rule{}
	for _, c := range l.Chains {
		if !found.Has(c.Name) || !c.AnyRules && !slices.Equal(found[c.Name].Rules, c.Rules) {
			section.Write(c.Name, c.Rules...)
			differences = append(differences, fmt.Sprintf("chain %s is missing or altered", c.Name))
		}
		for _, hook := range c.Hooks {
			rules, changed := updated[hook.From]
			if !changed {
				rules = found[hook.From].Rules
			}
			if !hook.IsReachable(rules) {
				updated[hook.From] = hook.EnsureJump(section, rules)
				differences = append(differences, fmt.Sprintf("chain %s does not lead to %s", hook.From, c.Name))
			}
		}
	}
	return differences
}

// Install writes whatever the tables lack of the layouts, in their order.
func (t Tool) Install(ctx context.Context, layouts ...Layout) error {
	var script Script
	for _, layout := range layouts {
		found, err := t.Read(ctx, layout.Table, layout.Names()...)
		if err != nil {
			return err
		}
		layout.Ensure(found, &script)
	}
	return t.Restore(ctx, &script)
}

// Checker detects drift from layouts, at most one for each tool and table. The zero Checker is ready.
type Checker struct {
	verified map[TableRef]string // the stamp of each table when it last matched its layout
}

// TableRef identifies a table of one family and back end.
type TableRef struct {
	Tool  Tool
	Table Table
}

func (r TableRef) String() string { return fmt.Sprintf("%s table %s", r.Tool, r.Table) }

// Check reads a table only if its stamp has changed, and then returns the chains.
// The stamp is taken first, so that a change during the read is detected by the next Check.
func (c *Checker) Check(ctx context.Context, tool Tool, expected Layout) (Chains, error) {
	at := TableRef{tool, expected.Table}
	stamp, err := tool.Stamp(expected.Table, expected.Names()...)
	if last, ok := c.verified[at]; err != nil || ok && last == stamp {
		return nil, err
	}
	found, err := tool.Read(ctx, expected.Table, expected.Names()...)
	if err != nil {
		return nil, err
	}
	if differences := expected.Ensure(found, new(Script)); len(differences) > 0 {
		return nil, fmt.Errorf("something changed Sluice's rules in the %s table of %s: %s", expected.Table, tool, differences[0])
	}
	if c.verified == nil {
		c.verified = map[TableRef]string{}
	}
	c.verified[at] = stamp
	return found, nil
}

// RemoveChains deletes the named chains, and the jumps to them from built-in ones. Where there is none it is quick.
func (t Tool) RemoveChains(ctx context.Context, table Table, names ...string) error {
	if len(names) == 0 {
		return nil
	}
	if found, err := t.FilterExisting(ctx, table, names...); len(found) == 0 {
		return err
	}
	isNamed := func(chain string) bool { return slices.Contains(names, chain) }
	if err := t.Unhook(ctx, table, isNamed); err != nil {
		return err
	}
	return t.DeleteChains(ctx, table, isNamed)
}

//go:build linux

package nft

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// CompareTable describes how a table differs from what a transaction would make of
// an empty one. It ignores the elements of dynamic sets.
func (c *Conn) CompareTable(t Table, tx *Tx) (differences []string, err error) {
	k := comparison{Conn: c, table: t, tx: tx}
	err = errors.Join(k.compareFlags(), k.compareChains(), k.compareObjectNames())
	for _, set := range tx.sets {
		if set.DynamicSize == 0 {
			err = errors.Join(err, k.compareAllElements(set))
		}
	}
	return k.differences, err
}

// CheckPart is ComparePart with the first difference as its error.
func (c *Conn) CheckPart(t Table, tx *Tx) error {
	differences, err := c.ComparePart(t, tx)
	if err == nil && len(differences) > 0 {
		return errors.New(differences[0])
	}
	return err
}

// ComparePart reads only the chains and elements that a transaction adds, and describes those that differ.
func (c *Conn) ComparePart(t Table, tx *Tx) (differences []string, err error) {
	k := comparison{Conn: c, table: t, tx: tx}
	err = errors.Join(k.compareFlags(), k.compareChains())
	for _, list := range tx.additions.lists {
		list.visit(func(expected Entry) { err = errors.Join(err, k.compareElement(list.set, expected)) })
	}
	return k.differences, err
}

type comparison struct {
	*Conn
	table       Table
	tx          *Tx
	differences []string
}

func (k *comparison) addDifference(format string, args ...any) {
	k.differences = append(k.differences, fmt.Sprintf("table %s: ", k.table)+fmt.Sprintf(format, args...))
}

// fetch returns nil for an object that does not exist.
func (k *comparison) fetch(command uint8, attrs nfnetlink.Attrs) (nfnetlink.Attrs, error) {
	found, err := k.socket.Fetch(k.table.message(command, attrs))
	if errors.Is(err, syscall.ENOENT) {
		return nil, nil
	}
	return found, err
}

func (k *comparison) compareFlags() error {
	table, err := k.fetch(unix.NFT_MSG_GETTABLE, k.table.attrs())
	if table.Get(unix.NFTA_TABLE_FLAGS).AsUint()&unix.NFT_TABLE_F_DORMANT != 0 {
		k.addDifference("it is dormant")
	}
	return err
}

// groupExpected returns the transaction's messages of one kind, by the name in an attribute.
func (k *comparison) groupExpected(command uint8, name uint16) map[string][]nfnetlink.Attrs {
	byName := map[string][]nfnetlink.Attrs{}
	for _, m := range k.tx.messages {
		if m.Command == command {
			byName[m.Attrs.Get(name).AsText()] = append(byName[m.Attrs.Get(name).AsText()], m.Attrs)
		}
	}
	return byName
}

func (k *comparison) compareChains() error {
	chains, rules := k.groupExpected(unix.NFT_MSG_NEWCHAIN, unix.NFTA_CHAIN_NAME), k.groupExpected(unix.NFT_MSG_NEWRULE, unix.NFTA_RULE_CHAIN)
	for _, name := range slices.Sorted(maps.Keys(chains)) {
		found, err := k.fetch(unix.NFT_MSG_GETCHAIN, Chain{k.table, name}.attrs())
		switch policy := found.Get(unix.NFTA_CHAIN_POLICY); {
		case err != nil:
			return err
		case found == nil:
			k.addDifference("chain %s is missing", name)
			continue
		case !containsAttrs(found, chains[name][0]) || policy != nil && policy.AsUint() == verdictDrop:
			k.addDifference("chain %s has another hook or policy", name)
		}
		if err := k.compareRules(name, rules[name]); err != nil {
			return err
		}
	}
	return nil
}

func (k *comparison) compareRules(chain string, expected []nfnetlink.Attrs) error {
	count, altered := 0, 0
	err := k.dump(k.table, unix.NFT_MSG_GETRULE, k.table.attrs().Text(unix.NFTA_RULE_CHAIN, chain), func(rule nfnetlink.Attrs) {
		count++
		if altered == 0 && count <= len(expected) && !isSameRule(rule, expected[count-1]) {
			altered = count
		}
	})
	if count != len(expected) {
		k.addDifference("chain %s has %d rules, not %d", chain, count, len(expected))
	} else if altered != 0 {
		k.addDifference("rule %d of chain %s is altered", altered, chain)
	}
	return err
}

func isSameRule(found, expected nfnetlink.Attrs) bool {
	expressions := func(rule nfnetlink.Attrs) (list []nfnetlink.Attrs) {
		for _, expression := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).All() {
			list = append(list, expression)
		}
		return list
	}
	return slices.EqualFunc(expressions(found), expressions(expected), containsAttrs)
}

// containsAttrs reports whether found has every attribute of expected. The kernel adds
// defaults, and gives every fourth register by the number of the wide one that starts there.
func containsAttrs(found, expected nfnetlink.Attrs) bool {
	if bytes.Equal(found, expected) {
		return true
	}
	if len(expected) == 4 && len(found) == 4 {
		offset := expected.AsUint() - unix.NFT_REG32_00
		return offset%4 == 0 && found.AsUint() == unix.NFT_REG_1+offset/4
	}
	nested := false
	for kind, value := range expected.All() {
		nested = true
		if !containsAttrs(found.Get(kind), value) {
			return false
		}
	}
	return nested
}

// compareObjectNames finds missing sets, and chains and sets that do not belong.
func (k *comparison) compareObjectNames() error {
	chains, chainsErr := k.Chains(k.table)
	expected := k.groupExpected(unix.NFT_MSG_NEWCHAIN, unix.NFTA_CHAIN_NAME)
	for _, chain := range chains {
		if expected[chain.Name] == nil {
			k.addDifference("chain %q does not belong there", chain.Name)
		}
	}
	sets, setsErr := k.Sets(k.table)
	expected = k.groupExpected(unix.NFT_MSG_NEWSET, unix.NFTA_SET_NAME)
	for _, set := range sets {
		if expected[set.Name] == nil {
			k.addDifference("set %q does not belong there", set.Name)
		}
		delete(expected, set.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(expected)) {
		k.addDifference("set %s is missing", name)
	}
	return errors.Join(chainsErr, setsErr)
}

func (l elementList) visit(visit func(Entry)) { visitEntries(l.attrs.Close(l.start), visit) }

func (k *comparison) compareAllElements(s *Set) error {
	unseen := map[string]Entry{}
	for _, list := range k.tx.additions.lists {
		if list.set == s {
			list.visit(func(expected Entry) { unseen[string(expected.Key())] = expected })
		}
	}
	// A dump repeats and misses elements while the kernel resizes the set, so each element that it missed is looked up.
	seen := make(map[string]struct{}, len(unseen))
	err := k.Entries(s, func(found Entry) {
		key := string(found.Key())
		if expected, isExpected := unseen[key]; isExpected {
			k.compareValues(s, found, expected)
		} else if _, repeated := seen[key]; !repeated {
			k.addDifference("%s has %s, which does not belong there", s.Name, s.Key.format(found.Key()))
		}
		delete(unseen, key)
		seen[key] = struct{}{}
	})
	for _, key := range slices.Sorted(maps.Keys(unseen)) {
		err = errors.Join(err, k.compareElement(s, unseen[key]))
	}
	return err
}

func (k *comparison) compareElement(s *Set, expected Entry) error {
	key := nfnetlink.Attrs{}.Nested(unix.NFTA_LIST_ELEM, appendData(nil, unix.NFTA_SET_ELEM_KEY, expected.Key()))
	reply, err := k.fetch(unix.NFT_MSG_GETSETELEM, s.attrs().Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, key))
	if reply == nil && err == nil {
		k.addDifference("%s lacks %s", s.Name, s.format(expected))
	}
	visitEntries(reply, func(found Entry) { k.compareValues(s, found, expected) })
	return err
}

func (k *comparison) compareValues(s *Set, found, expected Entry) {
	if (s.HasIntervals || !bytes.Equal(found.value(), expected.value())) && s.format(found) != s.format(expected) {
		k.addDifference("%s has %s, not %s", s.Name, s.format(found), s.format(expected))
	}
}

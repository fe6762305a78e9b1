//go:build linux

package nft

import (
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// Tx is a transaction under construction. The zero Tx is empty.
//
// Its steps run in order, except that elements come last, and among them
// deletions first: deleting and adding a key replaces its value.
type Tx struct {
	messages             []nfnetlink.Message
	deletions, additions elementLists
	sets                 []*Set // those that it adds
}

// Size is the number of bytes that the transaction's elements take.
func (tx *Tx) Size() int { return tx.deletions.size + tx.additions.size }

func (tx *Tx) takeMessages() []nfnetlink.Message {
	messages := tx.deletions.drain(tx.messages, unix.NFT_MSG_DELSETELEM, 0)
	messages = tx.additions.drain(messages, unix.NFT_MSG_NEWSETELEM, netlink.Create)
	tx.messages, tx.sets = nil, nil
	return messages
}

func (tx *Tx) add(t Table, command uint8, flags netlink.HeaderFlags, attrs nfnetlink.Attrs) {
	message := t.message(command, attrs)
	message.Flags = flags
	tx.messages = append(tx.messages, message)
}

// AddTable makes sure that a table exists and is not dormant.
func (tx *Tx) AddTable(t Table) {
	tx.add(t, unix.NFT_MSG_NEWTABLE, netlink.Create, t.attrs().Uint32(unix.NFTA_TABLE_FLAGS, 0))
}

// DeleteTable deletes a table with all that is in it.
func (tx *Tx) DeleteTable(t Table) { tx.add(t, unix.NFT_MSG_DELTABLE, 0, t.attrs()) }

// ResetTable replaces a table, which need not exist, with an empty one.
func (tx *Tx) ResetTable(t Table) {
	tx.AddTable(t)
	tx.DeleteTable(t)
	tx.AddTable(t)
}

// Chain names a chain.
type Chain struct {
	Table Table
	Name  string
}

func (c Chain) attrs() nfnetlink.Attrs { return c.Table.attrs().Text(unix.NFTA_CHAIN_NAME, c.Name) }

// Hook is a netfilter hook.
type Hook uint32

// The hooks. NAT happens at all but Forward.
const (
	Prerouting  Hook = unix.NF_INET_PRE_ROUTING
	Input       Hook = unix.NF_INET_LOCAL_IN
	Forward     Hook = unix.NF_INET_FORWARD
	Output      Hook = unix.NF_INET_LOCAL_OUT
	Postrouting Hook = unix.NF_INET_POST_ROUTING
)

// AddChain adds a chain that only a jump leads to.
func (tx *Tx) AddChain(c Chain, rules ...Rule) {
	tx.add(c.Table, unix.NFT_MSG_NEWCHAIN, netlink.Create, c.attrs())
	tx.AddRules(c, rules...)
}

// AddNATChain adds a chain that sees the first packet of each connection at a
// hook, unless a NAT chain of lower priority has translated it there.
func (tx *Tx) AddNATChain(c Chain, hook Hook, priority int32, rules ...Rule) {
	tx.addBaseChain(c, "nat", hook, priority, rules)
}

// AddFilterChain adds a chain that sees every packet at a hook.
func (tx *Tx) AddFilterChain(c Chain, hook Hook, priority int32, rules ...Rule) {
	tx.addBaseChain(c, "filter", hook, priority, rules)
}

func (tx *Tx) addBaseChain(c Chain, kind string, hook Hook, priority int32, rules []Rule) {
	hookAttrs := nfnetlink.Attrs{}.Uint32(unix.NFTA_HOOK_HOOKNUM, uint32(hook)).Uint32(unix.NFTA_HOOK_PRIORITY, uint32(priority))
	tx.add(c.Table, unix.NFT_MSG_NEWCHAIN, netlink.Create,
		c.attrs().Nested(unix.NFTA_CHAIN_HOOK, hookAttrs).Text(unix.NFTA_CHAIN_TYPE, kind))
	tx.AddRules(c, rules...)
}

// AddRules appends rules to a chain.
func (tx *Tx) AddRules(c Chain, rules ...Rule) {
	for _, rule := range rules {
		tx.add(c.Table, unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append,
			c.Table.attrs().Text(unix.NFTA_RULE_CHAIN, c.Name).Nested(unix.NFTA_RULE_EXPRESSIONS, nfnetlink.Attrs(rule)))
	}
}

// FlushChain deletes a chain's rules.
func (tx *Tx) FlushChain(c Chain) {
	tx.add(c.Table, unix.NFT_MSG_DELRULE, 0, c.Table.attrs().Text(unix.NFTA_RULE_CHAIN, c.Name))
}

// DeleteChains deletes chains to which nothing leads but their own rules.
func (tx *Tx) DeleteChains(chains ...Chain) {
	for _, c := range chains {
		tx.FlushChain(c)
	}
	for _, c := range chains {
		tx.add(c.Table, unix.NFT_MSG_DELCHAIN, 0, c.attrs())
	}
}

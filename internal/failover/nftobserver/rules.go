//go:build linux

package nftobserver

import (
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/failover"
	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nft"
	"sluice/internal/netutil"
)

const (
	// After NetworkPolicy's filters, whose drops say nothing of a backend, and after IPVS has taken its packets.
	priorityLate = 200
	// Between conntrack and NAT: the reset of a bridged packet passes no NAT, so it must have the Service's address already.
	priorityEarly = -150

	// replyGracePeriod is how long after a reply the rules skip set updates for that backend or connection.
	// A deleted element stays allocated until the kernel collects it, so deletions must be rare.
	replyGracePeriod = 300 * time.Millisecond
	// ackTimeout lets TCP retransmit three times, and has run out by its fourth try, after 3 s.
	ackTimeout = 2 * time.Second
	// unackedRetention outlasts the longest gap between retransmissions.
	unackedRetention = 3 * time.Minute

	maxDynamicSetSize = 1 << 17

	flagFIN, flagSYN, flagPSH = 0x01, 0x02, 0x08
	maxHeaderLength           = 120
)

// table is the observer's nftables table in one family. It identifies a server by the conntrack
// reply source, which is the backend whichever data plane selected it.
type table struct {
	nft.Table
	sets []*nft.Set

	alive      *nft.Set // servers that have just answered a SYN
	unanswered *nft.Set // server and client address
	answered   *nft.Set // server and client address

	watched        *managedSet // servers whose connections are timed
	removed        *managedSet // backend, and the destination that its clients asked for
	replySeen      *nft.Set    // connections with a reply packet within replyGracePeriod
	replySeenTwice *nft.Set    // those with two; retransmissions from a backend that receives nothing are too far apart to match
	unacked        *nft.Set    // connection and sequence number of data sent since, and not acknowledged
	unackedGrace   *nft.Set    // the elements of unacked that are younger than ackTimeout
}

func newTable(name string, family netutil.IPFamily) *table {
	t := &table{Table: nft.TableOf(name, family)}
	add := func(name string, key nft.Tuple, dynamicSize uint32) *nft.Set {
		t.sets = append(t.sets, &nft.Set{Table: t.Table, Name: name, Key: key, DynamicSize: dynamicSize})
		return t.sets[len(t.sets)-1]
	}
	server := nft.Tuple{t.Family.ReplySource(), nft.ReplySourcePort}
	pair, connection := server.With(t.Family.OriginalSource()), nft.Tuple{nft.Connection}
	t.alive, t.unanswered, t.answered = add("alive", server, maxDynamicSetSize), add("unanswered", pair, maxDynamicSetSize), add("answered", pair, maxDynamicSetSize)
	data := connection.With(nft.TCPSequence)
	t.replySeen, t.replySeenTwice = add("reply-seen", connection, maxDynamicSetSize), add("reply-seen-twice", connection, maxDynamicSetSize)
	t.unacked, t.unackedGrace = add("unacked", data, maxDynamicSetSize), add("unacked-grace", data, maxDynamicSetSize)
	t.watched = &managedSet{Set: add("watched", server, 0)}
	t.removed = &managedSet{Set: add("removed", server.With(t.Family.OriginalDest(), nft.OriginalDestPort), 0)}
	return t
}

func (t *table) getChain(name string) nft.Chain { return nft.Chain{Table: t.Table, Name: name} }

// newTCPRule starts each rule, since nft reads a connection's ports back only after a protocol.
func newTCPRule(statements ...nft.Rule) nft.Rule {
	return nft.All(nft.Protocol.Is([]byte{unix.IPPROTO_TCP}), nft.All(statements...))
}

var (
	fromClient = nft.Direction.Is([]byte{0})
	fromServer = nft.Direction.Is([]byte{1})
)

func hasFlag(flags byte) nft.Rule {
	return nft.TCPFlags.Masked([]byte{flags}, []byte{0}).IsNot([]byte{0})
}

func (t *table) addRuleset(tx *nft.Tx) {
	tx.AddTable(t.Table)
	for _, set := range t.sets {
		tx.AddSet(set)
	}
	t.addHandshake(tx)
	t.addTiming(tx)
	// These two rules are all that most packets cost.
	handshake := newTCPRule(hasFlag(flagSYN), t.getChain("handshake").Goto().Rule())
	timing := newTCPRule(t.watched.Lookup(t.watched.Key), t.getChain("timing").Goto().Rule())
	tx.AddFilterChain(t.getChain("prerouting"), nft.Prerouting, priorityEarly, timing)
	tx.AddFilterChain(t.getChain("input"), nft.Input, priorityLate, handshake)
	tx.AddFilterChain(t.getChain("forward"), nft.Forward, priorityLate, handshake)
	tx.AddFilterChain(t.getChain("output"), nft.Output, priorityLate, handshake, timing)
}

func (t *table) addHandshake(tx *nft.Tx) {
	tx.AddChain(t.getChain("handshake"),
		newTCPRule(fromClient, t.alive.LookupInverted(t.alive.Key), t.unanswered.DynsetAddWithTimeout(t.unanswered.Key, failover.UnansweredRetention)),
		newTCPRule(fromServer, t.alive.DynsetUpdate(t.alive.Key, replyGracePeriod)),
		newTCPRule(fromServer, t.answered.DynsetUpdate(t.answered.Key, failover.AnsweredRetention)),
		newTCPRule(fromServer, t.unanswered.DynsetDelete(t.unanswered.Key)))
}

// addTiming resets a connection that retransmits data after ackTimeout. A live backend answers each
// retransmission with a bare ACK, even if it has closed its listener or does not read.
// A backend that can send but not receive retransmits its own data, which the rules ignore.
func (t *table) addTiming(tx *nft.Tx) {
	id, sent, overdue, data := t.replySeenTwice.Key, t.unacked.Key, t.getChain("overdue"), t.getChain("data")
	reset := t.Family.Reject()[0]
	toNodePort := t.watched.Key.With(t.Family.OriginalDest().First(0), nft.OriginalDestPort)
	tx.AddChain(overdue, newTCPRule(t.removed.Lookup(t.removed.Key), reset), newTCPRule(t.removed.Lookup(toNodePort), reset))
	tx.AddChain(data,
		nft.All(fromServer, nft.Return()),
		// Where replies take another way, their absence here means nothing.
		newTCPRule(nft.Status.Has(kernel.StatusSeenReply), t.replySeenTwice.LookupInverted(id), t.unacked.LookupInverted(sent),
			t.unackedGrace.DynsetUpdate(sent, ackTimeout), t.unacked.DynsetUpdate(sent, unackedRetention), nft.Return()),
		newTCPRule(t.unacked.Lookup(sent), t.unacked.DynsetUpdate(sent, unackedRetention), t.unackedGrace.LookupInverted(sent), overdue.Goto().Rule()))
	tx.AddChain(t.getChain("timing"),
		newTCPRule(fromServer, t.replySeen.Lookup(id), t.replySeenTwice.DynsetUpdate(id, replyGracePeriod)),
		newTCPRule(fromServer, t.replySeen.DynsetUpdate(id, replyGracePeriod)),
		newTCPRule(hasFlag(flagPSH|flagFIN), data.Goto().Rule()),
		newTCPRule(t.Family.Length().Exceeds([]byte{0, maxHeaderLength}), data.Goto().Rule()),
		newTCPRule(fromServer, t.unacked.DynsetDelete(id.With(nft.TCPAcknowledgement))))
}

// Reading a packet's conntrack entry, and keeping that entry usable while it misses TCP segments.
#pragma once

#include "maps.h"

// The low bits of skb->_nfct.
enum { CT_INFO_MASK = 7, CT_ESTABLISHED = 0, CT_ESTABLISHED_REPLY = 3 };

enum {
	STATUS_EXPECTED = 1 << 0,
	STATUS_DST_NAT = 1 << 5,
	STATUS_SEQ_ADJUST = 1 << 6,
	STATUS_DYING = 1 << 9,
	STATUS_FIXED_TIMEOUT = 1 << 10,
	STATUS_HELPER = 1 << 13,
	STATUS_OFFLOAD = 1 << 14,
	STATUS_UNCACHEABLE = STATUS_EXPECTED | STATUS_SEQ_ADJUST | STATUS_DYING | STATUS_FIXED_TIMEOUT | STATUS_HELPER | STATUS_OFFLOAD,
};

enum { TCP_STATE_ESTABLISHED = 3, TCP_STATE_CLOSE_WAIT = 5 };
enum { TCP_FLAG_BE_LIBERAL = 0x08, TCP_FLAG_DATA_UNACKNOWLEDGED = 0x10, TCP_FLAG_MAXACK_SET = 0x20 };

// connection is a conntrack entry, and the direction of the current packet.
struct connection {
	struct nf_conn *entry;
	bool is_reply;
};

// get_connection returns false unless conntrack has classified the packet as established.
INLINE bool get_connection(struct sk_buff *skb, struct connection *c)
{
	u64 nfct = READ(skb->_nfct), info = nfct & CT_INFO_MASK;
	*c = (struct connection){(void *)(nfct - info), info == CT_ESTABLISHED_REPLY};
	return c->entry && (info == CT_ESTABLISHED || c->is_reply);
}

// get_tuple returns the tuple with which packets of one direction arrive. It takes the protocol and family from p.
INLINE struct tuple get_tuple(struct nf_conn *entry, bool reply, const struct packet *p)
{
	struct nf_conntrack_tuple *from = reply ? &entry->tuplehash[1].tuple : &entry->tuplehash[0].tuple;
	struct tuple t = {.sport = READ(from->src.u.all), .dport = READ(from->dst.u.all), .protocol = p->tuple.protocol, .ipv4 = p->tuple.ipv4};
	read_kernel(&t.src, sizeof(t.src), &from->src.u3);
	read_kernel(&t.dst, sizeof(t.dst), &from->dst.u3);
	if (t.ipv4) {
		t.src = map_ipv4(t.src.words[0]);
		t.dst = map_ipv4(t.dst.words[0]);
	}
	return t;
}

// is_cacheable is false if conntrack must see every packet, or if a lookup in the default zone would not find the entry.
INLINE bool is_cacheable(struct nf_conn *entry, u64 status) { return !(status & STATUS_UNCACHEABLE) && !READ_OPTIONAL(entry->zone.id); }

// is_liberal reports whether conntrack accepts segments outside its window. Only then may it miss any.
INLINE bool is_liberal(struct nf_conn *entry) { return READ(entry->proto.tcp.seen[0].flags) & TCP_FLAG_BE_LIBERAL; }

// request_flag_update asks the agent to set BE_LIBERAL and to clear DATA_UNACKNOWLEDGED and MAXACK_SET.
// A program cannot write these flags.
INLINE void request_flag_update(struct nf_conn *entry, const struct packet *p)
{
	struct tuple original = get_tuple(entry, false, p);
	ringbuf_output(&sluice_requests, &original, sizeof(original), 0);
}

// is_window_stale reports whether conntrack has missed segments, and so has accepted p without tracking it.
INLINE bool is_window_stale(const struct connection *c, const struct packet *p)
{
	enum { MAX_WINDOW = 1 << 30 };
	u32 original_end = READ(c->entry->proto.tcp.seen[0].td_end), reply_end = READ(c->entry->proto.tcp.seen[1].td_end);
	u32 sender_end = c->is_reply ? reply_end : original_end, receiver_end = c->is_reply ? original_end : reply_end;
	return sender_end - p->sequence > MAX_WINDOW || receiver_end - p->acknowledgement > MAX_WINDOW;
}

// restore_timeout gives the entry the timeout of its TCP state.
INLINE void restore_timeout(struct __sk_buff *skb, struct nf_conn *entry, u8 state, const struct packet *p)
{
	u32 *timeouts = READ(entry->ct_net.net)->ct.nf_ct_proto.tcp.timeouts;
	u64 milliseconds = READ(timeouts[state]) * 1000ULL / jiffies_per_second;
	// The packet has been translated, so its inverse is the tuple of the other direction.
	struct tuple t = invert_tuple(&p->tuple);
	struct bpf_ct_opts options = {.netns_id = -1, .l4proto = TCP};
	struct nf_conn *reference;
	if (t.ipv4) {
		struct bpf_sock_tuple key = {{t.src.words[3], t.dst.words[3], *(be32 *)&t.sport}};
		reference = bpf_skb_ct_lookup(skb, &key, 3 * sizeof(be32), &options, sizeof(options));
	} else {
		reference = bpf_skb_ct_lookup(skb, (void *)&t, sizeof(struct bpf_sock_tuple), &options, sizeof(options));
	}
	if (reference) {
		bpf_ct_change_timeout(reference, milliseconds < ~0U ? milliseconds : ~0U);
		bpf_ct_release(reference);
	}
}

// maintain_tcp_entry runs for every slow-path segment of a liberal connection, and returns true if the cache may take it.
// Two flags do harm when segments bypass conntrack. DATA_UNACKNOWLEDGED shortens the timeout to five minutes,
// and the acknowledgement that clears it may be a cache hit. MAXACK_SET makes resets invalid after 2 GiB.
INLINE bool maintain_tcp_entry(struct __sk_buff *skb, const struct connection *c, const struct packet *p)
{
	u8 state = READ(c->entry->proto.tcp.state);
	u8 flags = READ(c->entry->proto.tcp.seen[0].flags) | READ(c->entry->proto.tcp.seen[1].flags);
	if (state != TCP_STATE_ESTABLISHED && state != TCP_STATE_CLOSE_WAIT)
		return false;
	if (flags & TCP_FLAG_DATA_UNACKNOWLEDGED)
		restore_timeout(skb, c->entry, state, p);
	// Conntrack sets them only for segments that it tracks, so they stay cleared once its window is stale.
	if (flags & (TCP_FLAG_DATA_UNACKNOWLEDGED | TCP_FLAG_MAXACK_SET) && is_window_stale(c, p)) {
		request_flag_update(c->entry, p);
		return false;
	}
	return state == TCP_STATE_ESTABLISHED;
}

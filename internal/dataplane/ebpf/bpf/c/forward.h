// The ingress half of the flow cache: it forwards a hit, and records a miss for the egress half.
#pragma once

#include "maps.h"

// hash_tuple need not resist collisions: they cost speed only.
INLINE u32 hash_tuple(const struct tuple *t)
{
	u64 addresses = (u64)t->src.words[3] << 32 | t->dst.words[3], ports = (u64)t->sport << 16 | t->dport;
	return (addresses * 0x9e3779b97f4a7c15 + ports) * 0xc2b2ae3d27d4eb4f >> 32;
}

INLINE u8 *get_tcp_packet_count(u32 hash) { return &tcp_packet_counts[hash >> 16]; }

// count_tcp_packet returns true if the segment may use the cache.
INLINE bool count_tcp_packet(const struct packet *p, u32 hash)
{
	u8 *count = get_tcp_packet_count(hash);
	if (p->tcp_flags & TCP_SYN) {
		*count = 0;
		if (map_lookup(&sluice_flows, &p->tuple)) // the entry of an earlier connection with this tuple
			map_delete(&sluice_flows, &p->tuple);
	}
	if (p->tcp_flags != TCP_ACK)
		return false;
	if (*count >= MIN_TCP_PACKET_COUNT)
		return true;
	++*count;
	return false;
}

// count_miss returns true if the flow of p has missed often enough to repay a cache entry.
INLINE bool count_miss(const struct packet *p, u32 hash)
{
	hash ^= p->metadata.ifindex * 0x9e3779b9; // a packet passes each of several stacked interfaces
	struct miss_window *window = &miss_windows[hash >> (32 - MISS_WINDOW_INDEX_BITS)];
	u16 now = jiffies();
	if (window->tag != (u8)hash || (u16)(now - window->start) >= jiffies_per_second)
		*window = (struct miss_window){.start = now, .tag = hash};
	if (window->miss_count < MIN_PACKETS_PER_SECOND)
		window->miss_count++;
	return window->miss_count >= MIN_PACKETS_PER_SECOND;
}

// is_valid_for tests everything that the slow path could have based its decision on, other than the payload.
INLINE bool is_valid_for(const struct flow *flow, const struct packet *p)
{
	const struct metadata *expected = &flow->ingress, *actual = &p->metadata;
	return expected->ifindex == actual->ifindex && expected->mark == actual->mark &&
	       expected->version_and_dscp == actual->version_and_dscp && expected->ttl == actual->ttl &&
	       p->segment_size <= flow->max_segment_size && jiffies() < flow->expires &&
	       (p->tuple.protocol == TCP || flow->udp_epoch == udp_epoch);
}

// copy_valid_flow returns true if the copy of flow applies to p.
INLINE bool copy_valid_flow(const struct flow *flow, const struct packet *p, u32 hash, struct flow *copy)
{
	*copy = *flow;
	barrier();
	// The kernel reuses a deleted element without waiting for its readers.
	return flow->key_hash == hash && is_valid_for(copy, p);
}

INLINE u16 update_checksum(u16 checksum, u32 delta)
{
	u32 sum = (u16)~checksum + (delta & 0xffff) + (delta >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

// The rewrite functions return 0 or an error. They write with store_bytes, since a program that
// writes directly makes the kernel copy the headers of every cloned packet, also of a miss.

INLINE long rewrite_ipv4(struct __sk_buff *skb, u32 offset, const struct flow *flow)
{
	const struct ipv4_header *ip = (void *)(long)skb->data + offset;
	if ((long)(ip + 1) > skb->data_end)
		return -1;
	struct {
		struct ipv4_header ip;
		be16 sport, dport;
	} out = {*ip, flow->sport, flow->dport};
	out.ip.version_and_tos ^= flow->ingress.version_and_dscp ^ flow->egress.version_and_dscp;
	out.ip.ttl = flow->egress.ttl;
	out.ip.src = flow->src.words[3];
	out.ip.dst = flow->dst.words[3];
	out.ip.checksum = update_checksum(out.ip.checksum, flow->ipv4_checksum_delta);
	return store_bytes(skb, offset, &out, sizeof(out), 0);
}

INLINE long rewrite_ipv6(struct __sk_buff *skb, u32 offset, const struct flow *flow)
{
	const struct ipv6_header *ip = (void *)(long)skb->data + offset;
	if ((long)(ip + 1) > skb->data_end)
		return -1;
	struct ipv6_header out = *ip;
	out.version_and_class ^= flow->ingress.version_and_dscp ^ flow->egress.version_and_dscp;
	out.ttl = flow->egress.ttl;
	__builtin_memcpy(out.src, &flow->src, 2 * sizeof(union addr));
	// No header checksum offsets this change in a sum that the device has computed over the packet.
	return store_bytes(skb, offset, &out, sizeof(out), RECOMPUTE_CSUM) ?:
	       store_bytes(skb, offset + sizeof(out), &flow->sport, 2 * sizeof(be16), 0);
}

INLINE long update_transport_checksum(struct __sk_buff *skb, u32 offset, const struct tuple *t, const struct flow *flow)
{
	u32 flags = t->protocol == UDP ? MANGLED_ZERO : 0, old_ports = *(u32 *)&t->sport, new_ports = *(u32 *)&flow->sport;
	offset += t->ipv4 ? sizeof(struct ipv4_header) : sizeof(struct ipv6_header);
	offset += t->protocol == UDP ? UDP_CHECKSUM_OFFSET : TCP_CHECKSUM_OFFSET;
	long err = 0;
	if (flow->address_checksum_delta)
		err = l4_csum_replace(skb, offset, 0, flow->address_checksum_delta, flags | PSEUDO_HEADER);
	if (old_ports != new_ports)
		err |= l4_csum_replace(skb, offset, old_ports, new_ports, flags | sizeof(new_ports));
	return err;
}

INLINE long rewrite_ethernet(struct __sk_buff *skb, u32 link_header_size, const struct flow *flow)
{
	if (!flow->has_ethernet_header)
		return 0; // redirect removes any that the packet has
	if (!link_header_size && change_head(skb, ETH_HEADER_SIZE, 0))
		return -1;
	return store_bytes(skb, 0, flow->ethernet_header, ETH_HEADER_SIZE, 0);
}

// A redirected packet has this value in cb[0], which spares it the egress program. IP's receive path zeroes that word.
enum { CACHE_HIT_TAG = 0x51c3ca6e };

INLINE int apply_flow(struct __sk_buff *skb, u32 link_header_size, const struct packet *p, const struct flow *flow)
{
	if ((p->tuple.ipv4 ? rewrite_ipv4(skb, link_header_size, flow) : rewrite_ipv6(skb, link_header_size, flow)) ||
	    update_transport_checksum(skb, link_header_size, &p->tuple, flow) || rewrite_ethernet(skb, link_header_size, flow))
		return TC_DROP; // out of memory, or a truncated header
	if (!flow->redirect_to_peer) {
		skb->mark = flow->egress.mark;
		skb->priority = flow->priority;
		skb->cb[0] = CACHE_HIT_TAG;
		return redirect(flow->egress.ifindex, 0);
	}
	// The veth driver would have reset these three.
	skb->mark = 0;
	skb->priority = 0;
	if (skb->pkt_type != PACKET_HOST)
		change_type(skb, PACKET_HOST);
	return redirect_peer(flow->egress.ifindex, 0);
}

// record_miss passes p to the egress program if should_learn is true.
INLINE void record_miss(struct __sk_buff *skb, struct cpu_state *cpu, const struct packet *p, bool should_learn)
{
	struct sk_buff *kernel_skb = get_kernel_skb(cpu, skb);
	struct pending_packet *pending = get_pending_packet(cpu, kernel_skb);
	if (READ(kernel_skb->_nfct)) {
		// br_netfilter has run PREROUTING on a bridge port, and this is the bridge.
		if (pending->skb == (u64)kernel_skb) {
			pending->bridge_dev = (u64)READ(kernel_skb->dev);
			pending->last_ifindex = p->metadata.ifindex;
		}
		return;
	}
	cpu->latest_skb = (u64)kernel_skb;
	if (!should_learn) {
		// The record may be that of an earlier packet of this flow, whose address the kernel has reused.
		pending->skb = 0;
		pending->is_counted = true;
		return;
	}
	struct bpf_sock *sk = skb->sk;
	bool has_translated_socket = translate_pods && sk && (sk = get_full_socket(sk)) && storage_get(&sluice1_peers, sk, NULL, 0);
	*pending = (struct pending_packet){
		.skb = (u64)kernel_skb,
		.stack_pointer = get_address(cpu, p),
		.user_registers_hash = hash_user_registers(cpu),
		.dev = (u64)READ(kernel_skb->dev),
		.tuple = p->tuple,
		.metadata = p->metadata,
		.last_ifindex = p->metadata.ifindex,
		.udp_epoch = udp_epoch, // read before conntrack's lookup, so that no deletion is missed
		.has_translated_socket = has_translated_socket,
	};
}

INLINE int forward_packet(struct __sk_buff *skb, u32 link_header_size, const struct packet *p)
{
	u32 hash = hash_tuple(&p->tuple);
	if (p->tuple.protocol == TCP && !count_tcp_packet(p, hash))
		return TC_NEXT;
	struct cpu_state *cpu = get_cpu_state();
	if (!cpu)
		return TC_NEXT;
	struct flow *entry = map_lookup(&sluice_flows, &p->tuple), flow;
	bool is_busy = entry && entry->packet_count >= MIN_PACKETS_PER_SECOND;
	if (!entry || !copy_valid_flow(entry, p, hash, &flow)) {
		record_miss(skb, cpu, p, is_busy || count_miss(p, hash));
		return TC_NEXT;
	}
	if (!is_busy)
		entry->packet_count++;
	cpu->hit_count++;
	return apply_flow(skb, link_header_size, p, &flow);
}

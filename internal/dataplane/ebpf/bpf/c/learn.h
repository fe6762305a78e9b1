// The egress half of the flow cache: it compares a forwarded packet with its state at ingress, and caches the difference.
#pragma once

#include "conntrack.h"
#include "device.h"
#include "forward.h"

// is_same_call_chain reports whether the ingress program's caller is still on the stack. It is not
// after a queue such as NFQUEUE, whose consumer expects every packet. Kernel stacks are 16 KiB or more apart.
// An interrupt of user code runs on the task's own stack, as that task's later verdict does, but with other registers.
INLINE bool is_same_call_chain(struct cpu_state *cpu, const struct pending_packet *pending, const void *local_variable)
{
	enum { MAX_DEPTH = 8192 };
	return pending->stack_pointer - get_address(cpu, local_variable) < MAX_DEPTH && pending->user_registers_hash == hash_user_registers(cpu);
}

// is_safe_path is false if a cache hit would skip something that must see every packet.
INLINE bool is_safe_path(struct __sk_buff *skb, const struct pending_packet *pending, struct net_device *dev)
{
	struct bpf_xfrm_state ipsec;
	return skb->ingress_ifindex == pending->last_ifindex && is_in_host_netns(dev) && !get_ingress_hooks((void *)pending->dev) &&
	       !(pending->bridge_dev && get_ingress_hooks((void *)pending->bridge_dev)) && !get_egress_hooks(dev) &&
	       get_xfrm_state(skb, 0, &ipsec, sizeof(ipsec), 0);
}

// is_routed_to reports whether the packet's route has dev as its interface, and no encapsulation.
INLINE bool is_routed_to(struct sk_buff *skb, struct net_device *dev)
{
	enum { DST_NOREF = 1 };
	struct dst_entry *route = (void *)(READ(skb->_skb_refdst) & ~(u64)DST_NOREF);
	return READ(route->dev) == dev && !READ_OPTIONAL(route->lwtstate);
}

// select_redirect sets flow->redirect_to_peer. It returns false if a redirect to this interface would not be equivalent.
INLINE bool select_redirect(struct sk_buff *skb, struct net_device *dev, struct pending_packet *pending, struct flow *flow)
{
	struct interface *interface = map_lookup(&sluice_ifaces, &flow->egress.ifindex);
	if (!interface || interface->is_multipoint_tunnel)
		return false;
	struct net_device *peer = interface->is_veth ? get_veth_peer(dev, flow->ethernet_header) : NULL;
	bool skippable = can_skip_transmit(dev), ttl_unchanged = flow->egress.ttl == flow->ingress.ttl;
	flow->redirect_to_peer = peer && skippable && !has_xdp_program(peer);
	// A bridge floods to any port, so a port counts only if it leads to the frame's destination.
	// Otherwise the entry that was learned at the bridge stays.
	struct interface *master = interface->master_ifindex ? map_lookup(&sluice_ifaces, &interface->master_ifindex) : NULL;
	if (master && master->is_bridge)
		return peer && (pending->may_skip_bridge || (ttl_unchanged && !pending->bridge_dev));
	// br_netfilter also transmits on the bridge to resolve a neighbour, with the TTL unchanged and before any filter.
	if (ttl_unchanged || !is_routed_to(skb, dev))
		return false;
	pending->may_skip_bridge = skippable;
	return true;
}

INLINE void set_checksum_deltas(struct flow *flow, const struct tuple *ingress)
{
	if (!addrs_equal(&ingress->src, &flow->src) || !addrs_equal(&ingress->dst, &flow->dst))
		flow->address_checksum_delta = csum_diff(&ingress->src, 2 * sizeof(union addr), &flow->src, 2 * sizeof(union addr), 0);
	be16 before[2] = {flow->ingress.version_and_dscp, net16(flow->ingress.ttl << 8)};
	be16 after[2] = {flow->egress.version_and_dscp, net16(flow->egress.ttl << 8)};
	flow->ipv4_checksum_delta = csum_diff(before, sizeof(before), after, sizeof(after), flow->address_checksum_delta);
}

INLINE void learn_flow(struct __sk_buff *skb, struct sk_buff *kernel_skb, u32 link_header_size, struct pending_packet *pending, const struct packet *p)
{
	enum { MIN_MTU = 68 }; // covers the padding of a short Ethernet frame, which the slow path has trimmed
	struct net_device *dev = READ(kernel_skb->dev);
	if (!is_safe_path(skb, pending, dev))
		return;
	struct flow flow = {
		.key_hash = hash_tuple(&pending->tuple),
		.udp_epoch = pending->udp_epoch,
		.expires = jiffies() + jiffies_per_second,
		.ingress = pending->metadata,
		.egress = p->metadata,
		.src = p->tuple.src,
		.dst = p->tuple.dst,
		.sport = p->tuple.sport,
		.dport = p->tuple.dport,
		.priority = skb->priority,
		.max_segment_size = p->segment_size > MIN_MTU ? p->segment_size : MIN_MTU,
		.has_ethernet_header = link_header_size,
		.packet_count = 1,
	};
	if ((link_header_size && load_bytes(skb, 0, flow.ethernet_header, ETH_HEADER_SIZE)) || !select_redirect(kernel_skb, dev, pending, &flow))
		return;
	set_checksum_deltas(&flow, &pending->tuple);
	map_update(&sluice_flows, &pending->tuple, &flow, ANY); // a full cache costs speed only
}

// delete_flows makes conntrack see the rest of a connection's teardown in both directions.
INLINE void delete_flows(struct nf_conn *entry, const struct packet *p)
{
	struct tuple t = get_tuple(entry, false, p);
	map_delete(&sluice_flows, &t);
	t = get_tuple(entry, true, p);
	map_delete(&sluice_flows, &t);
}

// find_pending_packet returns the record that may be that of skb, or NULL.
INLINE struct pending_packet *find_pending_packet(struct cpu_state *cpu, struct sk_buff *skb, const struct packet *p)
{
	struct pending_packet *pending = get_pending_packet(cpu, skb);
	if (pending->skb == (u64)skb && (p->tuple.ipv4 || !pending->is_counted))
		return pending;
	if (p->tuple.ipv4)
		return NULL;
	// IPv6 replaces the skb with a clone to make room for a tunnel's headers. The latest record
	// may be that of a later packet of the same flow, so it counts only if the metadata is consistent.
	pending = get_pending_packet(cpu, (void *)cpu->latest_skb);
	bool is_consistent = pending->metadata.version_and_dscp == p->metadata.version_and_dscp && pending->metadata.ttl == p->metadata.ttl + 1;
	return pending->skb == (u64)skb || (is_consistent && !pending->is_counted) ? pending : NULL;
}

// is_pending_for compares tuples, since the kernel may have reused the address of a dropped packet.
INLINE bool is_pending_for(const struct pending_packet *pending, const struct connection *c, const struct packet *p)
{
	struct tuple arrival = get_tuple(c->entry, c->is_reply, p);
	return pending->tuple.protocol == p->tuple.protocol && tuples_equal(&pending->tuple, &arrival);
}

INLINE int handle_egress(struct __sk_buff *skb, u32 link_header_size)
{
	struct packet p;
	if (skb->cb[0] == CACHE_HIT_TAG || !skb->ingress_ifindex || !parse_packet(skb, link_header_size, &p) || p.tcp_flags & TCP_SYN)
		return TC_NEXT;
	struct cpu_state *cpu = get_cpu_state();
	if (!cpu)
		return TC_NEXT;
	struct sk_buff *kernel_skb = get_kernel_skb(cpu, skb);
	struct pending_packet *pending = find_pending_packet(cpu, kernel_skb, &p);
	bool is_tcp = p.tuple.protocol == TCP, has_translated_socket = pending && pending->has_translated_socket;
	struct connection c;
	if ((!is_tcp && !pending) || !get_connection(kernel_skb, &c))
		return TC_NEXT;
	bool liberal = is_tcp && is_liberal(c.entry);
	if (!liberal && !pending)
		return TC_NEXT;
	if (p.tcp_flags & (TCP_FIN | TCP_RST)) {
		if (liberal)
			delete_flows(c.entry, &p);
		return TC_NEXT;
	}
	u64 status = READ(c.entry->status);
	bool is_service = status & STATUS_DST_NAT || liberal || has_translated_socket;
	if (!is_service || !is_cacheable(c.entry, status))
		return TC_NEXT;
	bool may_cache = liberal ? maintain_tcp_entry(skb, &c, &p) : !is_tcp;
	asm volatile("" : "+r"(pending)); // keeps the next test, which older verifiers cannot infer from the earlier ones
	if (!pending || !is_pending_for(pending, &c, &p))
		return TC_NEXT;
	cpu->miss_count += !pending->is_counted;
	pending->is_counted = true;
	if (!learning_enabled || !is_same_call_chain(cpu, pending, &p))
		return TC_NEXT;
	if (may_cache) {
		learn_flow(skb, kernel_skb, link_header_size, pending, &p);
	} else if (!liberal && is_safe_path(skb, pending, READ(kernel_skb->dev))) {
		request_flag_update(c.entry, &p);
		*get_tcp_packet_count(hash_tuple(&pending->tuple)) = 0; // limits the rate of requests
	}
	return TC_NEXT;
}

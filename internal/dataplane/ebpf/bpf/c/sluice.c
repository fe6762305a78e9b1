// The programs of the ebpf data plane. docs/modes/ebpf.md describes the design.

#include "forward.h"
#include "learn.h"
#include "socket.h"

// The kernel requires a GPL-compatible licence for the conntrack functions and for reading kernel memory.
char LICENSE[] SEC("license") = "Dual BSD/GPL";

// These types are in no map's definition. Referencing them puts them in the BTF from which the Go types are generated.
const struct {
	enum hook_flag hook_flag;
	enum frontend_flag frontend_flag;
} types SEC(".rodata.types");

INLINE int handle_ingress(struct __sk_buff *skb, u32 link_header_size)
{
	struct packet p;
	if (!parse_packet(skb, link_header_size, &p))
		return TC_NEXT;
	if (p.tcp_flags == TCP_SYN && translate_pods)
		record_pod(skb, &p);
	return forward_packet(skb, link_header_size, &p);
}

// The suffix "eth" is for interfaces with an Ethernet header, and "ip" for those with no link-layer header.

SEC("tc") int sluice_in_eth(struct __sk_buff *skb) { return handle_ingress(skb, ETH_HEADER_SIZE); }

SEC("tc") int sluice_in_ip(struct __sk_buff *skb) { return handle_ingress(skb, 0); }

SEC("tc") int sluice_out_eth(struct __sk_buff *skb) { return handle_egress(skb, ETH_HEADER_SIZE); }

SEC("tc") int sluice_out_ip(struct __sk_buff *skb) { return handle_egress(skb, 0); }

// sluice_hooks returns the hook_flag bits of the interface skb->ifindex. The agent runs it for `sluice status`.
SEC("tc") int sluice_hooks(struct __sk_buff *skb)
{
	struct cpu_state *cpu = get_cpu_state();
	if (!cpu)
		return 0;
	struct net_device *dev = READ(get_kernel_skb(cpu, skb)->dev);
	return get_ingress_hooks(dev) | get_egress_hooks(dev);
}

static long delete_expired_flow(void *map, const struct tuple *key, struct flow *flow, u32 *remaining_count)
{
	if (jiffies() > flow->expires)
		map_delete(&sluice_flows, key);
	else
		++*remaining_count;
	return 0;
}

static long delete_idle_counter(void *map, const struct counter_key *key, struct counter *counter, void *unused)
{
	enum { IDLE_SECONDS = 3600 };
	if (jiffies() > counter->last_used + (u64)IDLE_SECONDS * jiffies_per_second)
		map_delete(&sluice_counters, key);
	return 0;
}

// sluice_gc deletes expired cache entries and idle counters, and returns the number of remaining cache entries.
SEC("syscall") int sluice_gc(void *unused)
{
	u32 remaining_count = 0;
	for_each_element(&sluice_flows, delete_expired_flow, &remaining_count, 0);
	for_each_element(&sluice_counters, delete_idle_counter, NULL, 0);
	return remaining_count;
}

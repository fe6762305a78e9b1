// The socket layer: it connects a TCP socket directly to a backend, but only where
// the backend sees the same client address as it would through nftables.
#pragma once

#include "maps.h"

enum { PROCEED = 1 };
enum { NF_LOCAL_OUT = 3 };

// lookup_service repeats the lookup, since the kernel reuses a deleted element without waiting for its readers.
INLINE bool lookup_service(const union addr *addr, be16 port, u32 index, struct service_value *copy)
{
	struct service_key key = {.addr = *addr, .port = port, .index = index};
	struct service_value *value = map_lookup(&sluice_services, &key);
	if (!value)
		return false;
	*copy = *value;
	return map_lookup(&sluice_services, &key) == value;
}

// get_master returns the bridge or bond of an interface, which is the one that netfilter sees, or else the interface itself.
INLINE struct interface *get_master(u32 ifindex)
{
	struct interface *interface = map_lookup(&sluice_ifaces, &ifindex);
	return interface && interface->master_ifindex ? map_lookup(&sluice_ifaces, &interface->master_ifindex) : interface;
}

// is_addressed_to_node is false for a frame that is only bridged through the node, or is for a macvlan interface.
INLINE bool is_addressed_to_node(struct __sk_buff *skb)
{
	if (skb->pkt_type == PACKET_HOST)
		return true;
	u16 mac[ETH_ADDR_SIZE / 2];
	struct interface *master = get_master(skb->ifindex);
	return master && !load_bytes(skb, 0, mac, sizeof(mac)) && mac[0] == master->mac[0] && mac[1] == master->mac[1] && mac[2] == master->mac[2];
}

// record_pod runs for each SYN. A packet keeps its socket across a veth pair and loses it when it is routed,
// so a SYN to a ClusterIP that arrives with its socket proves that the node serves the socket's namespace.
INLINE void record_pod(struct __sk_buff *skb, const struct packet *p)
{
	struct bpf_sock *sk = skb->sk;
	struct service_key frontend = {.addr = p->tuple.dst, .port = p->tuple.dport};
	if (!sk || !map_lookup(&sluice_services, &frontend) || !is_addressed_to_node(skb) || !(sk = get_full_socket(sk)))
		return;
	volatile struct bpf_sock *fields = sk; // the verifier requires a constant offset for each field
	be32 source4 = fields->src_ip4, source6 = fields->src_ip6[3], source = p->tuple.ipv4 ? source4 : source6;
	struct sock *tcp = get_tcp_socket(sk);
	if (!tcp || source != p->tuple.src.words[3] || tcp->__sk_common.skc_dport != p->tuple.dport)
		return;
	struct pod_key key = {.netns_cookie = tcp->__sk_common.skc_net.net->net_cookie, .ipv4 = p->tuple.ipv4};
	struct pod pod = {.addr = p->tuple.src, .ifindex = skb->ifindex}, *known = map_lookup(&sluice_pods, &key);
	if (known && known->ifindex == pod.ifindex && addrs_equal(&known->addr, &pod.addr))
		return;
	struct cpu_state *cpu = get_cpu_state();
	if (cpu && is_in_host_netns(READ(get_kernel_skb(cpu, skb)->dev)))
		map_update(&sluice_pods, &key, &pod, ANY);
}

// is_kernel_socket detects NFS and SMB clients, which reconnect to the address that they find in their socket.
INLINE bool is_kernel_socket(struct sock *sk)
{
	u64 word = 0;
	void *to = &word;
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
	to += sizeof(word) - FIELD(sk->sk_kern_sock, SIZE);
#endif
	read_kernel(to, FIELD(sk->sk_kern_sock, SIZE), (void *)sk + FIELD(sk->sk_kern_sock, OFFSET));
	return EXTRACT_BITS(sk->sk_kern_sock, word);
}

INLINE bool matches_pod_detector(const struct pod *pod)
{
	volatile struct prefix *cidr = is_ipv4(&pod->addr) ? &pod_cidrs[0] : &pod_cidrs[1];
	if ((pod->addr.halves[0] & cidr->mask.halves[0]) == cidr->addr.halves[0] && (pod->addr.halves[1] & cidr->mask.halves[1]) == cidr->addr.halves[1])
		return true;
	struct interface *master = get_master(pod->ifindex);
	return master && master->matches_pod_detector;
}

// classify_client returns the flag that a frontend needs for the sockets of net, or 0. For a pod it sets *client.
INLINE enum frontend_flag classify_client(struct net *net, bool ipv4, union addr *client)
{
	if (net->net_cookie == host_netns_cookie)
		return translate_host ? FRONTEND_FROM_NODE : 0;
	// A sidecar, a nested cluster or a firewall must see the Service's address.
	void *volatile hooks4 = net->nf.hooks_ipv4[NF_LOCAL_OUT], *volatile hooks6 = net->nf.hooks_ipv6[NF_LOCAL_OUT];
	if (!translate_pods || (ipv4 ? hooks4 : hooks6))
		return 0;
	struct pod_key key = {.netns_cookie = net->net_cookie, .ipv4 = ipv4};
	struct pod *pod = map_lookup(&sluice_pods, &key);
	if (!pod)
		return 0;
	*client = pod->addr;
	return matches_pod_detector(pod) ? FRONTEND_FROM_POD : FRONTEND_FROM_OUTSIDE;
}

INLINE void count_connection(const struct counter_key *key)
{
	struct counter *counter = map_lookup(&sluice_counters, key);
	if (!counter) {
		struct counter initial = {.last_used = jiffies()};
		map_update(&sluice_counters, key, &initial, NOEXIST);
		if (!(counter = map_lookup(&sluice_counters, key)))
			return;
	}
	counter->last_used = jiffies();
	__sync_fetch_and_add(&counter->connection_count, 1);
}

// translate_socket replaces *destination with a backend and returns true, or leaves the connection to nftables.
INLINE bool translate_socket(struct bpf_sock_addr *ctx, struct endpoint *destination, bool has_source_addr)
{
	struct bpf_sock *sk = ctx->sk;
	struct service_value frontend, backend;
	storage_delete(&sluice1_peers, sk); // from an earlier connect call
	// A source address, interface or mark may select another route. A source
	// port may be shared with a socket that is already connected to the backend.
	if (has_source_addr || sk->bound_dev_if || sk->mark || sk->src_port || !lookup_service(&destination->addr, destination->port, 0, &frontend))
		return false;
	struct sock *tcp = get_tcp_socket(sk);
	union addr client = {};
	if (!tcp || is_kernel_socket(tcp) || !(frontend.flags & classify_client(tcp->__sk_common.skc_net.net, is_ipv4(&destination->addr), &client)))
		return false;
	// NodeLocal DNSCache gives the node a ClusterIP, with netfilter rules that must see the packets.
	if (lookup_service(&destination->addr, 0, 0, &backend))
		return false;
	u32 index = 1 + ((u64)random32() * frontend.backend_count >> 32);
	if (!lookup_service(&destination->addr, destination->port, index, &backend) || addrs_equal(&backend.addr, &client))
		return false; // the backend list has just shrunk, or this is a hairpin
	if (!storage_get(&sluice1_peers, sk, destination, STORAGE_CREATE))
		return false;
	struct counter_key key = {*destination, {.addr = backend.addr, .port = backend.port}};
	count_connection(&key);
	*destination = key.backend;
	return true;
}

// The verifier allows only single-word accesses to the context, which volatile enforces.
INLINE void set_ipv6(volatile struct bpf_sock_addr *ctx, const struct endpoint *endpoint)
{
#pragma unroll
	for (int i = 0; i < 4; i++)
		ctx->user_ip6[i] = endpoint->addr.words[i];
	ctx->user_port = endpoint->port;
}

INLINE void set_ipv4(volatile struct bpf_sock_addr *ctx, const struct endpoint *endpoint)
{
	ctx->user_ip4 = endpoint->addr.words[3];
	ctx->user_port = endpoint->port;
}

SEC("cgroup/connect4") int sluice_connect4(struct bpf_sock_addr *ctx)
{
	struct endpoint destination = {.addr = map_ipv4(ctx->user_ip4), .port = ((volatile struct bpf_sock_addr *)ctx)->user_port};
	if (!destination.port)
		connect_probe_count++;
	if (ctx->protocol == TCP && translate_socket(ctx, &destination, ctx->sk->src_ip4))
		set_ipv4(ctx, &destination);
	return PROCEED;
}

SEC("cgroup/connect6") int sluice_connect6(struct bpf_sock_addr *ctx)
{
	if (ctx->protocol != TCP)
		return PROCEED;
	volatile struct bpf_sock_addr *user = ctx;
	volatile struct bpf_sock *sk = ctx->sk;
	struct endpoint destination = {
		.addr.words = {user->user_ip6[0], user->user_ip6[1], user->user_ip6[2], user->user_ip6[3]},
		.port = user->user_port,
	};
	if (translate_socket(ctx, &destination, sk->src_ip6[0] | sk->src_ip6[1] | sk->src_ip6[2] | sk->src_ip6[3]))
		set_ipv6(ctx, &destination);
	return PROCEED;
}

SEC("cgroup/getpeername4") int sluice_peer4(struct bpf_sock_addr *ctx)
{
	struct endpoint *frontend = storage_get(&sluice1_peers, ctx->sk, NULL, 0);
	if (frontend)
		set_ipv4(ctx, frontend);
	return PROCEED;
}

SEC("cgroup/getpeername6") int sluice_peer6(struct bpf_sock_addr *ctx)
{
	struct endpoint *frontend = storage_get(&sluice1_peers, ctx->sk, NULL, 0);
	if (frontend)
		set_ipv6(ctx, frontend);
	return PROCEED;
}

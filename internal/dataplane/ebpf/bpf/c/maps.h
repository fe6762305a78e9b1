// The maps and variables, and the types that the agent shares with the programs.
#pragma once

#include "packet.h"

// Constants that the agent sets before it loads the programs.
volatile const u32 jiffies_per_second = 0;
volatile const u64 host_netns_cookie = 0;
volatile const bool translate_host = false; // the socket layer translates the node's sockets
volatile const bool translate_pods = false; // the socket layer translates pods' sockets

// Variables that the agent sets while the programs run.
volatile bool learning_enabled;
volatile u32 udp_epoch; // an increment invalidates all UDP cache entries
volatile u32 connect_probe_count; // connect calls to port 0, with which the agent tests the cgroup hook
volatile struct prefix {
	union addr addr, mask;
} pod_cidrs[2]; // IPv4, IPv6

// is_in_host_netns is false for an interface that has been moved to a pod, to which its programs go with it.
INLINE bool is_in_host_netns(struct net_device *dev) { return READ(READ(dev->nd_net.net)->net_cookie) == host_netns_cookie; }

// flow is a cache entry: what the slow path did to the latest packet of one direction of a connection.
// Its key is that packet's tuple at ingress.
struct flow {
	u32 key_hash; // first, so that a reader detects an element that is being overwritten
	u32 udp_epoch;
	u64 expires; // in jiffies
	struct metadata ingress, egress;
	union addr src, dst; // at egress, like the ports
	be16 sport, dport;
	u32 priority;
	u32 max_segment_size; // the slow path forwarded this size unfragmented, so it fits every MTU that applies
	u32 address_checksum_delta, ipv4_checksum_delta;
	u16 ethernet_header[ETH_HEADER_SIZE / 2];
	bool has_ethernet_header;
	bool redirect_to_peer;
	u8 packet_count; // the one that it was learned from and the hits, up to MIN_PACKETS_PER_SECOND
};

struct {
	NUMBER(type, HASH);
	NUMBER(map_flags, NO_PREALLOC);
	NUMBER(max_entries, 1 << 18);
	TYPE(key, struct tuple);
	TYPE(value, struct flow);
} sluice_flows SEC(".maps");

// Packets of TCP connections since their SYN, by tuple hash, up to MIN_TCP_PACKET_COUNT. Shorter connections
// would not repay the conntrack update that caching needs. A hash collision only shifts the threshold.
enum { MIN_TCP_PACKET_COUNT = 16 };
u8 tcp_packet_counts[1 << 16];

// Learning an entry costs about as much as two hits save, so a flow with fewer packets stays on the slow path.
enum { MIN_PACKETS_PER_SECOND = 4 };

// miss_window counts the cache misses of one flow during one second. Another flow with the same index
// restarts it, which only delays learning: a cached flow is renewed by its entry's packet_count.
struct miss_window {
	u16 start; // the low bits of jiffies
	u8 tag; // hash bits that are not part of the index
	u8 miss_count; // up to MIN_PACKETS_PER_SECOND
};

enum { MISS_WINDOW_INDEX_BITS = 18 };
struct miss_window miss_windows[1 << MISS_WINDOW_INDEX_BITS];

// pending_packet passes a cache miss from the ingress program to the egress program.
struct pending_packet {
	u64 skb, stack_pointer, dev, bridge_dev; // kernel addresses
	u64 user_registers_hash;
	struct tuple tuple;
	struct metadata metadata;
	u32 last_ifindex; // the bridge's, if the packet went on from a port to its bridge
	u32 udp_epoch;
	bool has_translated_socket;
	bool may_skip_bridge; // it left by a bridge with no qdisc and no other hook
	bool is_counted; // in miss_count, at the first of several stacked interfaces
};

// A driver passes a batch of packets through tc before it routes the first, so each CPU has several pending packets.
enum { PENDING_PACKET_COUNT = 64 };
struct cpu_state {
	u64 hit_count, miss_count;
	u64 latest_skb; // of the latest pending packet
	u64 scratch[21]; // the size of struct pt_regs on x86-64
	struct pending_packet pending[PENDING_PACKET_COUNT];
};

struct {
	NUMBER(type, PERCPU_ARRAY);
	NUMBER(max_entries, 1);
	TYPE(key, u32);
	TYPE(value, struct cpu_state);
} sluice_cpus SEC(".maps");

INLINE struct cpu_state *get_cpu_state(void)
{
	u32 index = 0;
	return map_lookup(&sluice_cpus, &index);
}

// get_address converts a pointer to a number. The verifier stops tracking a pointer that is stored in a map.
INLINE u64 get_address(struct cpu_state *cpu, const void *pointer)
{
	volatile u64 *scratch = cpu->scratch;
	*scratch = (u64)pointer;
	return *scratch;
}

// hash_user_registers identifies the system call or interrupt by which the current task has entered the kernel.
INLINE u64 hash_user_registers(struct cpu_state *cpu)
{
	u64 hash = 0;
	read_kernel(cpu->scratch, sizeof(cpu->scratch), get_task_registers(get_current_task()));
#pragma unroll
	for (int i = 0; i < sizeof(cpu->scratch) / sizeof(u64); i++)
		hash += cpu->scratch[i];
	return hash;
}

INLINE struct sk_buff *get_kernel_skb(struct cpu_state *cpu, struct __sk_buff *skb) { return (void *)get_address(cpu, skb); }

INLINE struct pending_packet *get_pending_packet(struct cpu_state *cpu, const struct sk_buff *skb)
{
	enum { SKB_SIZE_BITS = 8 };
	return &cpu->pending[((u64)skb >> SKB_SIZE_BITS) % PENDING_PACKET_COUNT];
}

// Original tuples of the TCP connections whose conntrack flags the agent must update; see conntrack.h.
struct {
	NUMBER(type, RINGBUF);
	NUMBER(max_entries, 1 << 18);
} sluice_requests SEC(".maps");

struct interface {
	u32 master_ifindex;
	u16 mac[ETH_ADDR_SIZE / 2];
	bool is_veth;
	bool is_bridge;
	bool is_multipoint_tunnel; // it takes the remote endpoint from the packet's route
	bool matches_pod_detector;
	u16 padding;
};

struct {
	NUMBER(type, HASH);
	NUMBER(map_flags, NO_PREALLOC);
	NUMBER(max_entries, 16384);
	TYPE(key, u32);
	TYPE(value, struct interface);
} sluice_ifaces SEC(".maps");

// The socket layer's table. Index 0 is a frontend, and its backends have the indices from 1.
// A key with port 0 marks an address of the node.
struct service_key {
	union addr addr;
	u32 index;
	be16 port;
	u16 padding;
};

enum frontend_flag : u16 {
	FRONTEND_FROM_NODE = 1, // the socket layer may translate connections from that class of client
	FRONTEND_FROM_POD = 2,
	FRONTEND_FROM_OUTSIDE = 4,
};

struct service_value {
	u32 backend_count; // of a frontend
	enum frontend_flag flags; // of a frontend
	be16 port; // of a backend
	union addr addr; // of a backend
};

struct {
	NUMBER(type, HASH);
	NUMBER(map_flags, NO_PREALLOC);
	NUMBER(max_entries, 1 << 18);
	TYPE(key, struct service_key);
	TYPE(value, struct service_value);
} sluice_services SEC(".maps");

struct endpoint {
	u32 reserved;
	be16 port;
	u16 padding;
	union addr addr;
};

// The destination that a translated socket asked for. The next process takes this map over,
// so a change of its layout needs a new name.
struct {
	NUMBER(type, SK_STORAGE);
	NUMBER(map_flags, NO_PREALLOC);
	TYPE(key, s32);
	TYPE(value, struct endpoint);
} sluice1_peers SEC(".maps");

// The network namespaces whose own packets to ClusterIPs arrive at the node's interfaces.
struct pod_key {
	u64 netns_cookie;
	u64 ipv4;
};

struct pod {
	union addr addr;
	u32 ifindex, padding;
};

struct {
	NUMBER(type, LRU_HASH);
	NUMBER(max_entries, 4096);
	TYPE(key, struct pod_key);
	TYPE(value, struct pod);
} sluice_pods SEC(".maps");

// Connections that the socket layer has translated.
struct counter_key {
	struct endpoint frontend, backend;
};

struct counter {
	u64 connection_count, last_used;
};

struct {
	NUMBER(type, HASH);
	NUMBER(map_flags, NO_PREALLOC);
	NUMBER(max_entries, 1 << 17);
	TYPE(key, struct counter_key);
	TYPE(value, struct counter);
} sluice_counters SEC(".maps");

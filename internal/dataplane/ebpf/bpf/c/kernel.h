// The part of the kernel's interface that the programs use. No system header is
// included, so the objects depend on the compiler alone.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef u16 be16;
typedef u32 be32;
typedef _Bool bool;

#define true 1
#define false 0
#define NULL ((void *)0)

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define net16(x) __builtin_bswap16(x)
#define net32(x) __builtin_bswap32(x)
#else
#define net16(x) (x)
#define net32(x) (x)
#endif

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define barrier() asm volatile("" ::: "memory")

#define NUMBER(name, value) int(*name)[value]
#define TYPE(name, type) typeof(type) *name
enum { HASH = 1, PERCPU_ARRAY = 6, LRU_HASH = 9, SK_STORAGE = 24, RINGBUF = 27 };
enum { NO_PREALLOC = 1 };
enum { ANY = 0, NOEXIST = 1 };
enum { STORAGE_CREATE = 1 };

// These verdicts mean the same to tcx and to a clsact filter.
enum { TC_NEXT = -1, TC_DROP = 2 };
enum { PACKET_HOST = 0 };
enum { RECOMPUTE_CSUM = 1, PSEUDO_HEADER = 1 << 4, MANGLED_ZERO = 1 << 5 };

struct bpf_sock {
	u32 bound_dev_if, family, type, protocol, mark, priority;
	be32 src_ip4, src_ip6[4];
	u32 src_port;
};

struct __sk_buff {
	u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto, priority;
	u32 ingress_ifindex, ifindex, tc_index, cb[5], hash, tc_classid, data, data_end;
	u32 unused[21];
	struct bpf_sock *sk;
	u32 gso_size;
};

struct bpf_sock_addr {
	u32 user_family;
	be32 user_ip4, user_ip6[4], user_port;
	u32 family, type, protocol;
	be32 msg_src_ip4, msg_src_ip6[4];
	struct bpf_sock *sk;
};

struct bpf_xfrm_state {
	u32 unused[7];
};

struct bpf_sock_tuple {
	be32 words[9]; // source address, destination address, both ports
};

struct bpf_ct_opts {
	s32 netns_id, error;
	u8 l4proto, reserved[3];
};

// The loader relocates accesses to these fields with the running kernel's BTF.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct list_head {
	struct list_head *next, *prev;
};
struct nf_hook_entries {
	u16 num_hook_entries;
};
struct net {
	struct {
		struct nf_hook_entries *hooks_ipv4[5], *hooks_ipv6[5];
	} nf;
	struct {
		struct {
			struct {
				u32 timeouts[14];
			} tcp;
		} nf_ct_proto;
	} ct;
	u64 net_cookie;
};
typedef struct {
	struct net *net;
} possible_net_t;
struct sock {
	struct {
		be16 skc_dport;
		possible_net_t skc_net;
	} __sk_common;
	u8 sk_kern_sock : 1;
};
struct tcf_proto {
	struct tcf_proto *next;
	void *root;
};
struct mini_Qdisc {
	struct tcf_proto *filter_list;
};
struct bpf_mprog_bundle {
	u32 count;
};
struct bpf_mprog_entry {
	struct bpf_mprog_bundle *parent;
};
struct tcx_entry {
	struct mini_Qdisc *miniq;
	struct bpf_mprog_bundle bundle;
};
struct Qdisc {
	void *enqueue;
};
struct bpf_xdp_entity {
	void *prog, *link;
};
struct net_device {
	struct bpf_mprog_entry *tcx_ingress, *tcx_egress; // since Linux 6.6
	struct mini_Qdisc *miniq_ingress, *miniq_egress; // before Linux 6.6
	struct nf_hook_entries *nf_hooks_ingress, *nf_hooks_egress;
	struct Qdisc *qdisc;
	struct list_head ptype_all;
	struct bpf_xdp_entity xdp_state[3];
	void *xdp_prog;
	u8 *dev_addr;
	possible_net_t nd_net;
};
struct dst_entry {
	struct net_device *dev;
	void *lwtstate;
};
struct sk_buff {
	struct net_device *dev;
	u64 _skb_refdst, _nfct;
};
union nf_inet_addr {
	u32 all[4];
};
struct nf_conntrack_tuple {
	struct {
		union nf_inet_addr u3;
		union {
			be16 all;
		} u;
	} src, dst;
};
struct nf_conntrack_tuple_hash {
	struct nf_conntrack_tuple tuple;
};
struct ip_ct_tcp_state {
	u32 td_end;
	u8 flags;
};
struct nf_conn {
	struct {
		u16 id;
	} zone;
	struct nf_conntrack_tuple_hash tuplehash[2];
	u64 status;
	possible_net_t ct_net;
	union {
		struct {
			struct ip_ct_tcp_state seen[2];
			u8 state;
		} tcp;
	} proto;
};
#pragma clang attribute pop

enum { FIELD_OFFSET = 0, FIELD_SIZE = 1, FIELD_EXISTS = 2, FIELD_LEFT_SHIFT = 4, FIELD_RIGHT_SHIFT = 5 };
#define FIELD(field, property) __builtin_preserve_field_info(field, FIELD_##property)
#define KERNEL_SIZEOF(type) __builtin_preserve_type_info(*(type *)0, 1)
// EXTRACT_BITS returns a bit field's value, given the word that contains it.
#define EXTRACT_BITS(field, word) ((u64)(word) << FIELD(field, LEFT_SHIFT) >> FIELD(field, RIGHT_SHIFT))

// READ returns a field of a kernel structure, or 0 if its address is invalid.
#define READ(field) ({ typeof(field) _value; read_kernel(&_value, sizeof(_value), &(field)); _value; })
// READ_OPTIONAL also returns 0 if the kernel's version or configuration lacks the field.
#define READ_OPTIONAL(field) (FIELD(field, EXISTS) ? READ(field) : 0)

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u32 (*const random32)(void) = (void *)7;
static long (*const store_bytes)(struct __sk_buff *, u32 offset, const void *from, u32 size, u64 flags) = (void *)9;
static long (*const l4_csum_replace)(struct __sk_buff *, u32 offset, u64 from, u64 to, u64 flags) = (void *)11;
static long (*const redirect)(u32 ifindex, u64 flags) = (void *)23;
static long (*const load_bytes)(const struct __sk_buff *, u32 offset, void *to, u32 size) = (void *)26;
static long (*const csum_diff)(const void *from, u32 from_size, const void *to, u32 to_size, u32 seed) = (void *)28;
static long (*const change_type)(struct __sk_buff *, u32 type) = (void *)32;
static long (*const change_head)(struct __sk_buff *, u32 size, u64 flags) = (void *)43;
static long (*const get_xfrm_state)(struct __sk_buff *, u32 index, struct bpf_xfrm_state *, u32 size, u64 flags) = (void *)66;
static struct bpf_sock *(*const get_full_socket)(struct bpf_sock *) = (void *)95;
static void *(*const storage_get)(void *map, void *sk, void *value, u64 flags) = (void *)107;
static long (*const storage_delete)(void *map, void *sk) = (void *)108;
static long (*const read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static u64 (*const jiffies)(void) = (void *)118;
static long (*const ringbuf_output)(void *map, const void *data, u64 size, u64 flags) = (void *)130;
static struct sock *(*const get_tcp_socket)(void *sk) = (void *)137;
static long (*const redirect_peer)(u32 ifindex, u64 flags) = (void *)155;
static void *(*const get_current_task)(void) = (void *)158;
static long (*const for_each_element)(void *map, void *callback, void *context, u64 flags) = (void *)164;
static void *(*const get_task_registers)(void *task) = (void *)175;

#define KFUNC __attribute__((section(".ksyms")))
extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, u32, struct bpf_ct_opts *, u32) KFUNC;
extern int bpf_ct_change_timeout(struct nf_conn *, u32 milliseconds) KFUNC;
extern void bpf_ct_release(struct nf_conn *) KFUNC;

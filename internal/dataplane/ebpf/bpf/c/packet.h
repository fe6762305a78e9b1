// Parsing of TCP and UDP packets.
#pragma once

#include "kernel.h"

enum { ETH_ADDR_SIZE = 6, ETH_HEADER_SIZE = 14, ETH_IPV4 = 0x0800, ETH_IPV6 = 0x86dd };
enum { TCP = 6, UDP = 17 };
enum { TCP_FIN = 0x01, TCP_SYN = 0x02, TCP_RST = 0x04, TCP_ACK = 0x10 };

// An IPv4 address is stored in its mapped form, ::ffff:a.b.c.d.
union addr {
	u8 bytes[16];
	be32 words[4];
	u64 halves[2];
};

INLINE bool addrs_equal(const union addr *a, const union addr *b)
{
	return !((a->halves[0] ^ b->halves[0]) | (a->halves[1] ^ b->halves[1]));
}

INLINE bool is_ipv4(const union addr *a) { return !a->halves[0] && a->words[2] == net32(0xffff); }

INLINE union addr map_ipv4(be32 ip) { return (union addr){.words = {0, 0, net32(0xffff), ip}}; }

struct tuple {
	union addr src, dst;
	be16 sport, dport;
	u16 protocol;
	u16 ipv4; // distinguishes IPv4 from an IPv6 packet with mapped addresses
};

INLINE bool tuples_equal(const struct tuple *a, const struct tuple *b)
{
	return addrs_equal(&a->src, &b->src) && addrs_equal(&a->dst, &b->dst) && a->sport == b->sport && a->dport == b->dport;
}

INLINE struct tuple invert_tuple(const struct tuple *t)
{
	return (struct tuple){.src = t->dst, .dst = t->src, .sport = t->dport, .dport = t->sport, .protocol = t->protocol, .ipv4 = t->ipv4};
}

struct ipv4_header {
	be16 version_and_tos, length, id, fragment;
	u8 ttl, protocol;
	u16 checksum;
	be32 src, dst;
};

struct ipv6_header {
	be16 version_and_class, flow_label, length;
	u8 protocol, ttl;
	be32 src[4], dst[4];
};

struct tcp_header {
	be16 sport, dport;
	be32 sequence, acknowledgement;
	u8 data_offset, flags;
};

enum { UDP_HEADER_SIZE = 8, UDP_CHECKSUM_OFFSET = 6, TCP_CHECKSUM_OFFSET = 16 };

// metadata is what netfilter and routing may read or change in a packet, apart from its tuple.
struct metadata {
	u32 ifindex, mark;
	be16 version_and_dscp; // the first 16 bits of the IP header, without the ECN and flow label bits
	u16 ttl;
};

struct packet {
	struct tuple tuple;
	struct metadata metadata;
	u32 segment_size; // the IP length on the wire; with GSO, that of one segment
	u32 sequence, acknowledgement;
	u32 tcp_flags; // FIN, SYN, RST and ACK
};

// parse_packet returns false for a packet that the cache never handles: another protocol, a
// fragment, IP options or extension headers, a VLAN tag, or headers outside the linear data.
INLINE bool parse_packet(struct __sk_buff *skb, u32 link_header_size, struct packet *p)
{
	void *network = (void *)(long)skb->data + link_header_size, *end = (void *)(long)skb->data_end;
	struct tcp_header *transport;
	u32 header_size;
	if (skb->vlan_present)
		return false;
	if (skb->protocol == net16(ETH_IPV4)) {
		enum { VERSION_AND_SIZE = 0x45, FRAGMENT_MASK = 0x3fff };
		struct ipv4_header *ip = network;
		transport = network + sizeof(*ip);
		if ((void *)transport + UDP_HEADER_SIZE > end || *(u8 *)ip != VERSION_AND_SIZE || ip->fragment & net16(FRAGMENT_MASK))
			return false;
		p->tuple = (struct tuple){.src = map_ipv4(ip->src), .dst = map_ipv4(ip->dst), .protocol = ip->protocol, .ipv4 = true};
		p->metadata = (struct metadata){.version_and_dscp = ip->version_and_tos & net16(0xfffc), .ttl = ip->ttl};
		header_size = sizeof(*ip);
	} else if (skb->protocol == net16(ETH_IPV6)) {
		struct ipv6_header *ip = network;
		transport = network + sizeof(*ip);
		if ((void *)transport + UDP_HEADER_SIZE > end)
			return false;
		p->tuple = (struct tuple){.protocol = ip->protocol};
		__builtin_memcpy(&p->tuple, ip->src, 2 * sizeof(union addr));
		p->metadata = (struct metadata){.version_and_dscp = ip->version_and_class & net16(0xffc0), .ttl = ip->ttl};
		header_size = sizeof(*ip);
	} else {
		return false;
	}
	p->tuple.sport = transport->sport;
	p->tuple.dport = transport->dport;
	p->metadata.ifindex = skb->ifindex;
	p->metadata.mark = skb->mark;
	if (p->tuple.protocol == UDP) {
		p->sequence = p->acknowledgement = p->tcp_flags = 0;
		header_size += UDP_HEADER_SIZE;
	} else if (p->tuple.protocol == TCP && (void *)(transport + 1) <= end) {
		p->sequence = net32(transport->sequence);
		p->acknowledgement = net32(transport->acknowledgement);
		p->tcp_flags = transport->flags & (TCP_FIN | TCP_SYN | TCP_RST | TCP_ACK);
		header_size += transport->data_offset >> 4 << 2;
	} else {
		return false;
	}
	u32 gso_size = skb->gso_size;
	p->segment_size = gso_size ? header_size + gso_size : skb->len - link_header_size;
	return true;
}

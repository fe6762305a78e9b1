// What other software has attached to an interface. The kernel sends no event
// for most of it, so the programs read it whenever they renew a cache entry.
#pragma once

#include "packet.h"

enum hook_flag : u32 {
	HOOK_TC_INGRESS = 1, // a tcx program or tc filter other than Sluice's
	HOOK_TC_EGRESS = 2,
	HOOK_NETDEV_INGRESS = 4, // an nftables netdev chain or flowtable
	HOOK_NETDEV_EGRESS = 8,
};

INLINE bool has_other_tcx_program(struct bpf_mprog_entry *entry)
{
	struct bpf_mprog_bundle *bundle = READ(entry->parent);
	struct tcx_entry *tcx = NULL;
	tcx = (void *)bundle - FIELD(tcx->bundle, OFFSET);
	return READ(bundle->count) != 1 || READ(tcx->miniq); // miniq is set while clsact has a filter
}

// Sluice's filter is a cls_bpf classifier, whose private data begins with the list of its programs.
INLINE bool has_other_filter(struct mini_Qdisc *clsact)
{
	struct tcf_proto *classifier = READ(clsact->filter_list);
	struct list_head *programs = READ(classifier->root);
	return READ(classifier->next) || READ(programs->next) != READ(programs->prev);
}

INLINE enum hook_flag get_ingress_hooks(struct net_device *dev)
{
	bool tc = FIELD(dev->tcx_ingress, EXISTS) ? has_other_tcx_program(READ(dev->tcx_ingress)) : has_other_filter(READ(dev->miniq_ingress));
	return (tc ? HOOK_TC_INGRESS : 0) | (READ_OPTIONAL(dev->nf_hooks_ingress) ? HOOK_NETDEV_INGRESS : 0);
}

INLINE enum hook_flag get_egress_hooks(struct net_device *dev)
{
	bool tc = FIELD(dev->tcx_egress, EXISTS) ? has_other_tcx_program(READ(dev->tcx_egress)) : has_other_filter(READ(dev->miniq_egress));
	return (tc ? HOOK_TC_EGRESS : 0) | (READ_OPTIONAL(dev->nf_hooks_egress) ? HOOK_NETDEV_EGRESS : 0);
}

// can_skip_transmit is false if the interface has a qdisc, such as a bandwidth limit, or a packet capture.
INLINE bool can_skip_transmit(struct net_device *dev)
{
	return !READ(READ(dev->qdisc)->enqueue) && READ(dev->ptype_all.next) == &dev->ptype_all;
}

// get_veth_peer returns the peer of a veth interface if it is in another namespace and owns the address destination_mac.
INLINE struct net_device *get_veth_peer(struct net_device *dev, const u16 *destination_mac)
{
	// The driver's private data follows the device, and begins with the peer.
	enum { NETDEV_ALIGN = 32 };
	struct net_device **private_data = (void *)dev + ((KERNEL_SIZEOF(struct net_device) + NETDEV_ALIGN - 1) & -NETDEV_ALIGN);
	struct net_device *peer = READ(*private_data);
	u16 mac[ETH_ADDR_SIZE / 2];
	if (read_kernel(mac, sizeof(mac), READ(peer->dev_addr)) || READ(peer->nd_net.net) == READ(dev->nd_net.net))
		return NULL;
	return mac[0] == destination_mac[0] && mac[1] == destination_mac[1] && mac[2] == destination_mac[2] ? peer : NULL;
}

INLINE bool has_xdp_program(struct net_device *dev)
{
	enum { XDP_MODE_DRIVER = 1 };
	return READ(dev->xdp_prog) || READ(dev->xdp_state[XDP_MODE_DRIVER].prog) || READ(dev->xdp_state[XDP_MODE_DRIVER].link);
}

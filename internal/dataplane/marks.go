package dataplane

// GetServiceMark returns the packet mark that Sluice's nftables and iptables rules exchange
// while the NAT chains run. A packet keeps it only after a rollback from the iptables or IPVS mode.
// Bit 15 is the one that kubelet reserved for KUBE-MARK-DROP until Kubernetes 1.26, so CNI plugins leave it alone.
func GetServiceMark(masqueradeBit uint8) uint32 {
	if masqueradeBit == 15 {
		return 1 << 14
	}
	return 1 << 15
}

package dryrun

import (
	"net/netip"
	"slices"

	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// outcome is the result of comparing one connection with the plan.
type outcome uint8

const (
	unrelated outcome = iota // it is not for a Service
	agreed
	inconclusive
	// The rest are differences.
	otherBackend
	notTranslated
	wouldReject
	wouldDrop
	wouldNotServe
	wouldMasquerade
	wouldNotMasquerade
	numOutcomes

	firstDifference = otherBackend
)

// outcomeTexts has each outcome's name, for JSON and metrics, and each difference's description.
var outcomeTexts = [numOutcomes]struct{ name, description string }{
	agreed:             {name: "Agreed"},
	inconclusive:       {name: "Inconclusive"},
	otherBackend:       {"OtherBackend", "went to a backend that Sluice would not select"},
	notTranslated:      {"NotTranslated", "went untranslated, and Sluice would forward them to a backend"},
	wouldReject:        {"WouldReject", "passed, and Sluice would reject them"},
	wouldDrop:          {"WouldDrop", "passed, and Sluice would drop them"},
	wouldNotServe:      {"WouldNotServe", "were translated at a port or address that Sluice would not serve"},
	wouldMasquerade:    {"WouldMasquerade", "kept their source address, and Sluice would masquerade them"},
	wouldNotMasquerade: {"WouldNotMasquerade", "were masqueraded, and Sluice would keep their source address"},
}

func getDestination(e *conntrack.Entry) netutil.Key {
	return netutil.Key{Addr: e.Destination.Addr(), Port: e.Destination.Port(), Protocol: e.Protocol}
}

// isTranslated compares the tuples, since IPVS sets no DNAT status.
func isTranslated(e *conntrack.Entry) bool { return e.ReplySource != e.Destination }

func isMasqueraded(e *conntrack.Entry) bool { return e.ReplyDestination.Addr() != e.Client.Addr() }

// compareEntry also returns the frontend concerned, if any. getInterfaceTo returns a client's ingress interface.
func (v *planView) compareEntry(e *conntrack.Entry, getInterfaceTo func(netip.Addr) string) (outcome, *model.Frontend) {
	f := v.lookupFrontend(getDestination(e))
	if f == nil {
		return v.compareWithoutFrontend(e)
	}
	client := e.Client.Addr()
	// kube-proxy's IPVS mode binds Service addresses to the node, which then connects from them.
	isFromNode := v.isNodeAddr(client) || client == e.Destination.Addr()
	interfaceName := ""
	if !isFromNode && (v.pods.Interface != "" || v.pods.InterfacePrefix != "") {
		interfaceName = getInterfaceTo(client)
	}
	action := f.Actions[v.pods.ClassifySource(client, interfaceName, isFromNode)]
	switch {
	case !f.AllowsSource(client) || action.Verdict == model.Drop:
		return wouldDrop, f
	case action.Verdict == model.Reject:
		return wouldReject, f
	case action.Backends.Contains(e.ReplySource):
		return v.compareSource(e, action.Masquerade, isFromNode), f
	case isTranslated(e):
		return otherBackend, f
	case e.Destination.Addr().IsLoopback(): // kube-proxy's nftables mode relays localhost NodePorts through a socket
		return unrelated, nil
	}
	return notTranslated, f
}

// compareSource reports a difference only where the entry proves one. A masquerade may leave the node's own
// address as it is, none applies to a backend on a node address, and CNI plugins masquerade what leaves the pod network.
func (v *planView) compareSource(e *conntrack.Entry, expectsMasquerade, isFromNode bool) outcome {
	backend := e.ReplySource.Addr()
	expectsMasquerade = expectsMasquerade || backend == e.Client.Addr()
	switch {
	case isFromNode || v.isNodeAddr(backend):
	case expectsMasquerade && !isMasqueraded(e):
		return wouldMasquerade
	case !expectsMasquerade && isMasqueraded(e) && v.pods.Matches(backend, ""):
		return wouldNotMasquerade
	}
	return agreed
}

// compareWithoutFrontend takes a translation at an unknown address for another program's, which Sluice leaves alone.
func (v *planView) compareWithoutFrontend(e *conntrack.Entry) (outcome, *model.Frontend) {
	addr := e.Destination.Addr()
	_, isClusterIP := v.clusterIPs[addr]
	nodePort := v.index.Frontends[toNodePortKey(getDestination(e))]
	switch {
	case isClusterIP && isTranslated(e):
		return wouldNotServe, nil
	case isClusterIP:
		return wouldReject, nil
	case isTranslated(e) && v.isNodeAddr(addr) && slices.Contains(nodePort.ListBackends(), e.ReplySource):
		return wouldNotServe, nodePort
	case !isTranslated(e) && !v.isNodeAddr(addr) && v.isInServiceRange(addr):
		return wouldDrop, nil
	}
	return unrelated, nil
}

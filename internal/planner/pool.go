package planner

import (
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// backendPool is the backends of one Service port, or of its port range, in one family.
type backendPool struct {
	id        model.RuleID     // without its Class
	cluster   model.BackendSet // empty only if no endpoint anywhere is usable
	local     model.BackendSet // only for a Service with a Local policy
	algorithm model.Algorithm
	serving   []netip.AddrPort // only for UDP
	ejected   []netip.AddrPort
}

// selection holds the candidates of one Service port. The next selectCandidates overwrites it.
type selection struct{ all, cluster, local []candidate }

func (b *serviceBuilder) selectCandidates(in *familyInput, port model.ServicePort, isRange bool) *selection {
	s := &b.selectionBuffer
	s.all = listCandidates(s.all, in.index.lookup(portKey{port.Name, port.Protocol}, isRange), in.maxBackends)
	s.cluster, s.local = applyTopologyHints(selectLowestTier(s.cluster, s.all, false), b.NodeName, b.zone), s.local[:0]
	if b.service.InternalLocal || b.service.ExternalLocal {
		s.local = selectLowestTier(s.local, s.all, true)
	}
	return s
}

func (b *serviceBuilder) buildPool(in *familyInput, port model.ServicePort, isRange bool) backendPool {
	s := b.selectCandidates(in, port, isRange)
	p := backendPool{
		id:        model.RuleID{Owner: model.PortName{Service: b.service.Name, Port: port.Name}, IPFamily: in.family, HasRanges: isRange},
		algorithm: b.algorithm, ejected: b.selectEjected(in, s, port, isRange),
	}
	p.cluster, p.local = weighBackends(removeEjected(s.cluster, p.ejected), b.split), weighBackends(removeEjected(s.local, p.ejected), b.split)
	in.limiter.limitSlots(&p, in.limiter.countLists(b.service, in, port, isRange))
	if port.Protocol == netutil.UDP {
		p.serving = slices.DeleteFunc(listServing(s.all), func(backend netip.AddrPort) bool {
			return netutil.ContainsSorted(p.ejected, backend) && !p.cluster.Contains(backend) && !p.local.Contains(backend)
		})
	}
	clusterClass, localClass := model.InternalRule, model.ExternalRule
	if b.service.InternalLocal {
		clusterClass, localClass = model.ExternalRule, model.InternalRule
	}
	p.cluster = preserveIndices(b.previous.getBackends(p.id, clusterClass, model.FromNode), p.cluster)
	if len(p.local) > 0 {
		p.local = preserveIndices(b.previous.getBackends(p.id, localClass, model.FromOutside), p.local)
	}
	return p
}

func (p backendPool) buildAction(backends model.BackendSet, masquerade bool) model.ForwardingAction {
	switch {
	case len(p.cluster) == 0:
		return model.ForwardingAction{Verdict: model.Reject}
	case len(backends) == 0:
		// A retransmission may yet be sent to a node that has an endpoint.
		return model.ForwardingAction{Verdict: model.Drop}
	}
	return model.ForwardingAction{Verdict: model.Forward, Masquerade: masquerade, Backends: backends}
}

// countReadyLocal leaves out an endpoint that is ejected on any port, or drained
// while another is not, so that load balancers turn to other nodes.
func (b *serviceBuilder) countReadyLocal(in *familyInput) int {
	local, drainedLocal, hasUndrained := map[netip.Addr]struct{}{}, map[netip.Addr]struct{}{}, false
	for _, slice := range b.slices {
		if slice.Family != in.family || len(slice.Ports) == 0 {
			continue
		}
		addrs, isDrained := local, b.getSliceAttributes(slice, b.split).isDrained
		if isDrained {
			addrs = drainedLocal
		}
		for _, e := range slice.Endpoints {
			hasUndrained = hasUndrained || e.Ready && !isDrained
			if e.Local && e.Ready && !in.ejectedAddrs[e.Addr] {
				addrs[e.Addr] = struct{}{}
			}
		}
	}
	if hasUndrained {
		return len(local)
	}
	return len(drainedLocal)
}

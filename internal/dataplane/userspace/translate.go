package userspace

import (
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// directClass is added to the class of a rule whose backends the kernel uses directly.
// Its RuleID then differs from that of the version that leads to the relay.
const directClass model.RuleClass = 0x80

// ruleCache maps a rule to an edited copy, so that frontends which share the one share the other.
type ruleCache map[*model.ForwardingRule]*model.ForwardingRule

// derive returns a copy of f with the edited rule. It calls edit once for each rule.
func (c ruleCache) derive(f *model.Frontend, edit func(*model.ForwardingRule)) *model.Frontend {
	derived := *f
	derived.ForwardingRule = c[f.ForwardingRule]
	if derived.ForwardingRule == nil {
		derived.ForwardingRule = new(*f.ForwardingRule)
		edit(derived.ForwardingRule)
		c[f.ForwardingRule] = derived.ForwardingRule
	}
	return &derived
}

// isOwnBackend reports whether f is one of its own backends, as for a daemon on the node whose address is also its
// external IP. The relay's dial would be redirected too, so the kernel serves those.
func isOwnBackend(f *model.Frontend) bool {
	isSelf := func(backend model.Backend) bool {
		return (backend.Port() == f.Port || f.IsRange()) && (f.IsNodePort() || backend.Addr() == f.Addr)
	}
	return slices.ContainsFunc(f.Actions[model.FromNode].Backends, isSelf) ||
		slices.ContainsFunc(f.Actions[model.FromOutside].Backends, isSelf)
}

// isRedirected reports whether the kernel has a frontend for f, which may be nil.
func isRedirected(f *model.Frontend) bool {
	return f != nil && f.Protocol != netutil.SCTP && !f.Addr.IsLoopback()
}

// translator turns the frontends of one change into those that the kernel gets.
type translator struct {
	listeners       *redirectListeners
	relayed, direct ruleCache
	members         map[*model.ForwardingRule][]netip.AddrPort
}

func (r *redirect) newTranslator() *translator {
	return &translator{&r.listeners, ruleCache{}, ruleCache{}, map[*model.ForwardingRule][]netip.AddrPort{}}
}

// isOwnBackend avoids a scan of the backends for each of a rule's many addresses.
func (t *translator) isOwnBackend(f *model.Frontend) bool {
	if f.Kind == model.ExternalIP || f.Kind == model.LoadBalancerIP {
		members, cached := t.members[f.ForwardingRule]
		if !cached {
			members = f.ListBackends()
			t.members[f.ForwardingRule] = members
		}
		if !netutil.ContainsSorted(members, netip.AddrPortFrom(f.Addr, f.Port)) && !netutil.ContainsSorted(members, netip.AddrPortFrom(f.Addr, 0)) {
			return false
		}
	}
	return isOwnBackend(f)
}

// translate returns what the kernel has for a frontend, which may be nothing.
func (t *translator) translate(f *model.Frontend) *model.Frontend {
	switch {
	case !isRedirected(f):
		return nil
	case t.isOwnBackend(f):
		return t.direct.derive(f, func(rule *model.ForwardingRule) { rule.Class += directClass })
	}
	return t.relayed.derive(f, func(rule *model.ForwardingRule) {
		rule.AffinityTimeout, rule.Serving, rule.Ejected, rule.Algorithm, rule.HashKey = 0, nil, nil, model.Random, 0
		for client, action := range f.Actions {
			if action.Verdict == model.Forward {
				// A packet for the node itself is never masqueraded, but has the mark by which the host's firewall lets it in.
				isForwardedPacket := model.TrafficSource(client) != model.FromNode
				rule.Actions[client] = model.ForwardingAction{Verdict: model.Forward, Masquerade: isForwardedPacket, Backends: t.listeners.getBackends(f.Key, model.TrafficSource(client))}
			}
		}
	})
}

func (r *redirect) translateChange(c *model.Change) model.Change {
	t := r.newTranslator()
	translated := *c
	translated.Frontends = nil
	for _, frontendChange := range c.Frontends {
		if before, after := t.translate(frontendChange.Old), t.translate(frontendChange.New); !before.Equal(after) {
			translated.Frontends = append(translated.Frontends, model.FrontendChange{Old: before, New: after})
		}
	}
	return translated
}

func (r *redirect) translatePlan(p *model.Plan) *model.Plan {
	translated := *p
	translated.Change = r.translateChange(&p.Change)
	return &translated
}

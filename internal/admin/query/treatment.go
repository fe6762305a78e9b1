package query

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// buildTreatments has one entry for each group of classes with the same forwarding action.
func (q *Querier) buildTreatments(s *explainContext, f *model.Frontend) (all []api.Treatment) {
	for _, group := range groupClasses(s.listClasses(f), func(a, b model.TrafficSource) bool {
		return f.Actions[a].Verdict == f.Actions[b].Verdict && slices.Equal(f.Actions[a].Backends, f.Actions[b].Backends) &&
			s.view.HasLocalPolicy(f.Kind, a) == s.view.HasLocalPolicy(f.Kind, b)
	}) {
		t := q.buildTreatment(s, f, group)
		for _, alike := range groupClasses(group, func(a, b model.TrafficSource) bool { return f.Actions[a].Masquerade == f.Actions[b].Masquerade }) {
			t.Clients = nil
			for _, class := range alike {
				t.Clients = append(t.Clients, class.String())
			}
			t.Masquerade = t.Verdict == model.Forward.String() && (f.Actions[alike[0]].Masquerade || q.Relayed || s.localhost)
			all = append(all, t)
		}
	}
	return all
}

// listClasses returns the classes of client that the request covers.
func (s *explainContext) listClasses(f *model.Frontend) []model.TrafficSource {
	switch {
	case s.From.IsValid():
		return []model.TrafficSource{s.trafficSource}
	case s.localhost:
		return []model.TrafficSource{model.FromNode}
	case !s.pods.Covers(f.Family()):
		return []model.TrafficSource{model.FromNode, model.FromOutside}
	}
	return []model.TrafficSource{model.FromPod, model.FromNode, model.FromOutside}
}

func groupClasses(classes []model.TrafficSource, isAlike func(a, b model.TrafficSource) bool) (groups [][]model.TrafficSource) {
	for _, class := range classes {
		if i := slices.IndexFunc(groups, func(group []model.TrafficSource) bool { return isAlike(group[0], class) }); i >= 0 {
			groups[i] = append(groups[i], class)
		} else {
			groups = append(groups, []model.TrafficSource{class})
		}
	}
	return groups
}

// buildTreatment describes classes that differ at most in masquerading. It leaves Clients and Masquerade unset.
func (q *Querier) buildTreatment(s *explainContext, f *model.Frontend, group []model.TrafficSource) api.Treatment {
	action := f.Actions[group[0]]
	t := api.Treatment{Verdict: action.Verdict.String()}
	subject := "Connections from " + s.describeGroup(group, f.Family())
	if s.From.IsValid() {
		addSentence(&t, "%s", s.describeClient())
		subject = "Its connections"
	}
	if s.From.IsValid() && !f.AllowsSource(s.From) {
		t.Verdict = model.Drop.String()
		addSentence(&t, "%s are dropped, because it is outside the loadBalancerSourceRanges %s.", subject, describeSources(f.SourceRanges))
		return t
	}
	t.Endpoints = q.convertEndpoints(s.view.ListEndpointSelections(f, group[0]), f.Kind)
	switch action.Verdict {
	case model.Reject:
		addSentence(&t, "%s are rejected, because %s.", subject, s.describeMissingBackends(f, len(t.Endpoints)))
	case model.Drop:
		addSentence(&t, "%s are dropped, because %s is Local and this node has no usable endpoint.", subject, getPolicyField(f.Kind))
	case model.Forward:
		addSentence(&t, "%s are forwarded to %s.", subject, describeChoice(action, t.Endpoints))
		addSentence(&t, "%s", s.describeSourceNAT(f, group, q.Relayed))
		s.describeBalancing(&t, f)
	}
	if f.HasSourceRanges && !s.From.IsValid() {
		addSentence(&t, "Clients outside the loadBalancerSourceRanges %s are dropped.", describeSources(f.SourceRanges))
	}
	return t
}

func addSentence(t *api.Treatment, format string, args ...any) {
	t.Sentences = append(t.Sentences, fmt.Sprintf(format, args...))
}

func (s *explainContext) describeSourceNAT(f *model.Frontend, group []model.TrafficSource, isRelayed bool) string {
	masqueraded := slices.DeleteFunc(slices.Clone(group), func(class model.TrafficSource) bool { return !f.Actions[class].Masquerade })
	switch {
	case isRelayed:
		return "They are relayed, so the backend sees this node's address."
	case len(masqueraded) == len(group) || s.localhost:
		return "They are masqueraded, so the backend sees this node's address."
	case len(masqueraded) > 0:
		return fmt.Sprintf("Those from %s are masqueraded, so the backend sees this node's address. The others keep their source address.", joinClasses(masqueraded))
	case slices.ContainsFunc(f.Actions[group[0]].Backends, func(b model.Backend) bool { return b.Addr() == s.From }):
		return "The source address is preserved, except where the client gets itself as the backend: such a hairpin is masqueraded."
	}
	return "The source address is preserved."
}

func (s *explainContext) describeBalancing(t *api.Treatment, f *model.Frontend) {
	if s.view.Split != nil {
		addSentence(t, "The traffic split is %s. A member without usable endpoints gives up its share.", describeSplit(s.view.Split))
	}
	if f.Algorithm != model.Random {
		addSentence(t, "The algorithm is %s.", describeAlgorithm(f))
	}
	if f.IsRange() {
		addSentence(t, "The destination port is kept, since the frontend is a port range.")
	}
	if f.AffinityTimeout != 0 {
		addSentence(t, "Session affinity keeps a client on its backend until %s after its last connection.", f.AffinityTimeout)
	}
}

func describeChoice(action model.ForwardingAction, endpoints []api.Endpoint) string {
	choice := fmt.Sprintf("one of %d backends", len(action.Backends))
	if len(action.Backends) == 1 {
		choice = "one backend"
	}
	if slices.ContainsFunc(endpoints, func(e api.Endpoint) bool { return e.LeftOut == "" && e.State != "ready" }) {
		choice += ", terminating but still serving, since none is ready"
	}
	return choice
}

func (s *explainContext) describeMissingBackends(f *model.Frontend, endpoints int) string {
	if endpoints > 0 {
		return "no endpoint is ready"
	}
	if !s.view.HasEndpoints(f.Family()) {
		return "the Service has no endpoints"
	}
	return fmt.Sprintf("the Service has no endpoints for the %s port named %q: %s", f.Protocol, f.Owner.Port, s.describeSlicePorts(f.Family()))
}

// describeSlicePorts lists the ports of the Service's slices in one family.
func (s *explainContext) describeSlicePorts(family netutil.IPFamily) string {
	if s.slicePorts[family] == "" {
		var descriptions []string
		for _, port := range s.view.ListSlicePorts(family) {
			descriptions = append(descriptions, describePort(port.Name, port.Port, port.Protocol))
		}
		s.slicePorts[family] = "its EndpointSlices offer no port"
		if len(descriptions) > 0 {
			s.slicePorts[family] = "its EndpointSlices offer only " + joinTruncated(descriptions)
		}
	}
	return s.slicePorts[family]
}

func describeSources(sources []netip.Prefix) string {
	if len(sources) > maxListedItems {
		return fmt.Sprintf("%v and %d more", sources[:maxListedItems], len(sources)-maxListedItems)
	}
	return fmt.Sprint(sources)
}

func (s *explainContext) describeGroup(group []model.TrafficSource, family netutil.IPFamily) string {
	if slices.Contains(group, model.FromOutside) && !s.pods.Covers(family) {
		return joinClasses(group) + " (which includes pods, since clusterCIDR or detectLocalMode does not cover them)"
	}
	return joinClasses(group)
}

func joinClasses(classes []model.TrafficSource) string {
	var words []string
	for _, class := range classes {
		words = append(words, [...]string{"pods", "this node", "outside"}[class])
	}
	return joinWords(words)
}

func (s *explainContext) describeClient() string {
	family := netutil.GetIPFamily(s.From)
	cidr := s.pods.CIDRs[family]
	switch {
	case s.trafficSource == model.FromPod && cidr.IsValid():
		return fmt.Sprintf("%s is a pod, since it is in %s.", s.From, cidr)
	case s.trafficSource == model.FromPod:
		return fmt.Sprintf("%s is a pod, since it arrives on the interface %q.", s.From, s.ingressInterface)
	case s.trafficSource == model.FromNode:
		return fmt.Sprintf("%s is this node, since it is one of its addresses.", s.From)
	case cidr.IsValid():
		return fmt.Sprintf("%s is an outside client, since it is neither in %s nor this node's.", s.From, cidr)
	case !s.pods.Covers(family):
		return fmt.Sprintf("%s counts as an outside client, since clusterCIDR or detectLocalMode does not cover %s pods.", s.From, family)
	case s.ingressInterface == "":
		return fmt.Sprintf("%s is treated as an outside client: pods are detected by interface, and its interface is unknown.", s.From)
	}
	return fmt.Sprintf("%s is an outside client, since its interface %q is not a pod interface.", s.From, s.ingressInterface)
}

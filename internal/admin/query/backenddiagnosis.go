package query

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"sluice/internal/admin/api"
	"sluice/internal/english"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// portBackends holds the backends of one Service port, in both families, by what the evidence says of them.
type portBackends struct {
	owner    model.PortName
	protocol netutil.Protocol

	all, refusing, silent, working []testedBackend
	ejected                        []testedBackend // they are in no other list
}

// testedBackend is an endpoint with its evidence.
type testedBackend struct {
	*api.Endpoint
	*backendEvidence
}

func (d *diagnosis) groupBackendsByPort() (ports []*portBackends) {
	type listedKey struct {
		port    string
		backend netip.AddrPort
	}
	byName, isListed := map[string]*portBackends{}, map[listedKey]bool{}
	for i, c := range d.claims {
		for _, treatment := range d.frontends[i].Treatments {
			for j := range treatment.Endpoints {
				e := &treatment.Endpoints[j]
				isEjected := netutil.ContainsSorted(c.Ejected, e.Address)
				if e.LeftOut != "" && !isEjected || isListed[listedKey{c.Owner.Port, e.Address}] {
					continue
				}
				isListed[listedKey{c.Owner.Port, e.Address}] = true
				if byName[c.Owner.Port] == nil {
					byName[c.Owner.Port] = &portBackends{owner: c.Owner, protocol: c.Protocol}
					ports = append(ports, byName[c.Owner.Port])
				}
				byName[c.Owner.Port].add(testedBackend{e, cmp.Or(d.backends[backendKey{Address: e.Address, Protocol: c.Protocol}], &backendEvidence{})})
			}
		}
	}
	return ports
}

func (p *portBackends) add(b testedBackend) {
	if b.LeftOut != "" {
		p.ejected = append(p.ejected, b)
		return
	}
	p.all = append(p.all, b)
	switch {
	case b.probe == api.ProbeRefused || b.Refused > 0:
		p.refusing = append(p.refusing, b)
	case b.probe.IsFailure() || b.Unanswered > 0 && (p.protocol != netutil.UDP || b.Answered == 0):
		p.silent = append(p.silent, b)
	case b.probe == api.ProbeAnswered || b.Answered > 0:
		p.working = append(p.working, b)
	}
}

func (d *diagnosis) diagnoseBackends(p *portBackends) {
	switch {
	case len(p.refusing) == 0:
	case len(p.working) > 0 || slices.ContainsFunc(p.refusing, testedBackend.hasAcceptedProbe):
		d.addFinding(d.describeSomeRefusing(p))
	default:
		d.addFinding(d.describeAllRefusing(p))
	}
	switch {
	case len(p.silent) == 0:
	case p.protocol != netutil.UDP || slices.ContainsFunc(p.silent, func(b testedBackend) bool { return b.probe.IsFailure() }):
		d.addFinding(d.describeSilent(p))
	default:
		d.addFinding(d.describeSilentUDP(p))
	}
	if len(p.ejected) > 0 {
		d.addFinding(api.Finding{
			Cause:   api.CauseEjected,
			Summary: fmt.Sprintf("Connections to %s avoid %s, which failover has ejected: the pod or its node is down, or does not listen.", p.owner, describeBackends(p.ejected)),
		})
	}
}

func (b testedBackend) hasAcceptedProbe() bool { return b.probe == api.ProbeAnswered }

// describeAllRefusing names both causes: a closed port looks the same, whichever side has the wrong number.
func (d *diagnosis) describeAllRefusing(p *portBackends) api.Finding {
	field, wrongPort := d.describeWrongPort(p.owner.Port, p.refusing[0].Address.Port())
	finding := api.Finding{
		Cause: api.CauseAllRefuse, Fields: []string{field},
		Summary: fmt.Sprintf("Connections to %s are refused by %s: %s, or the pods do not listen on that port.",
			p.owner, describeBackendCount(len(p.refusing), len(p.all)), wrongPort),
		Reasons: append(d.describeRefusals(p.refusing), "A process that listens only on 127.0.0.1 refuses them too."),
	}
	if len(p.refusing)+len(p.silent) < len(p.all) {
		finding.Reasons = append(finding.Reasons, "The other backends were not tested."+d.suggestProbe())
	}
	return finding
}

// describeWrongPort says which field has set the port number of a Service port's backends.
func (d *diagnosis) describeWrongPort(portName string, number uint16) (field, description string) {
	path, targetPort := d.findPortSpec(portName)
	switch field = path + ".targetPort"; {
	case d.view.Split != nil:
		return field, fmt.Sprintf("the targetPort (%d) of a split member is wrong", number)
	case d.spec != nil && d.spec.Selector == "":
		return field, fmt.Sprintf("the EndpointSlice's port (%d), which replaces targetPort without a selector, is wrong", number)
	case targetPort.Type == intstr.String:
		return field, fmt.Sprintf("%s (%q, the containerPort %d) is wrong", field, targetPort.StrVal, number)
	}
	return field, fmt.Sprintf("%s (%d) is wrong", field, number)
}

func (d *diagnosis) describeSomeRefusing(p *portBackends) api.Finding {
	finding := api.Finding{Cause: api.CauseSomeRefuse, Reasons: d.describeRefusals(p.refusing)}
	prefix := fmt.Sprintf("Connections to %s are refused by %s: ", p.owner, describeBackendCount(len(p.refusing), len(p.all)))
	if !slices.ContainsFunc(p.refusing, func(b testedBackend) bool { return !b.hasAcceptedProbe() }) {
		finding.Summary = prefix + "a NetworkPolicy or firewall rejects some clients, or the pods do not listen all the time."
		return finding
	}
	finding.Summary = prefix + fmt.Sprintf("the process does not listen on %s.", describeBackends(p.refusing))
	hasFamily := func(backends []testedBackend, isIPv4 bool) bool {
		return slices.ContainsFunc(backends, func(b testedBackend) bool { return b.Address.Addr().Is4() == isIPv4 })
	}
	if isIPv4 := p.refusing[0].Address.Addr().Is4(); !hasFamily(p.refusing, !isIPv4) && !hasFamily(p.working, isIPv4) && len(p.working) > 0 {
		finding.Reasons = append(finding.Reasons, "The other IP family works, so the process may listen in only one.")
	} else {
		finding.Reasons = append(finding.Reasons, "Other backends accept connections. A readinessProbe on this port would take such a pod out of the Service.")
	}
	return finding
}

func (d *diagnosis) describeRefusals(backends []testedBackend) (reasons []string) {
	probeCount, refusedCount := 0, 0
	for _, b := range backends {
		refusedCount += b.Refused
		if b.probe == api.ProbeRefused {
			probeCount++
		}
	}
	if probeCount > 0 {
		reasons = append(reasons, fmt.Sprintf("%s refused a probe from this node.", english.FormatCount(probeCount, "backend")))
	}
	if refusedCount > 0 {
		reasons = append(reasons, fmt.Sprintf("Conntrack saw %s in %s.", english.FormatCount(refusedCount, "refused connection"), d.Watch))
	}
	return reasons
}

func (d *diagnosis) describeSilent(p *portBackends) api.Finding {
	finding := api.Finding{Cause: api.CauseUnanswered, Reasons: describeUnanswered(p.silent)}
	prefix := fmt.Sprintf("Connections to %s get no reply from %s: a NetworkPolicy or firewall drops them on the way", p.owner, describeBackendCount(len(p.silent), len(p.all)))
	isAlive := func(b testedBackend) bool {
		return b.hasAcceptedProbe() || b.Answered > 0 && b.answeredIdleTime < b.unansweredIdleTime
	}
	if slices.ContainsFunc(p.silent, func(b testedBackend) bool { return !isAlive(b) }) {
		finding.Summary = prefix + ", or the pods or their nodes are down."
	} else {
		finding.Summary = prefix + ", or the pods are overloaded."
		finding.Reasons = append(finding.Reasons, "The backends are up: they have answered other connections.")
	}
	if len(p.silent) < len(p.all) {
		finding.Reasons = append(finding.Reasons, fmt.Sprintf("The replies are missing from %s.", describeBackends(p.silent)))
	}
	finding.Reasons = append(finding.Reasons, d.suggestPolicyCheck())
	return finding
}

func (d *diagnosis) suggestPolicyCheck() string {
	return fmt.Sprintf("A policy must allow the backends' port, and not the Service's. Check the client's namespace, and: kubectl -n %s get networkpolicy", d.view.Name.Namespace)
}

func (d *diagnosis) describeSilentUDP(p *portBackends) api.Finding {
	field, wrongPort := d.describeWrongPort(p.owner.Port, p.silent[0].Address.Port())
	return api.Finding{
		Cause: api.CauseNoUDPReply, Fields: []string{field},
		Summary: fmt.Sprintf("Datagrams to %s get no reply from %s: the protocol has none, a NetworkPolicy drops them, %s, or the pods do not listen.",
			p.owner, describeBackendCount(len(p.silent), len(p.all)), wrongPort),
		Reasons: describeUnanswered(p.silent),
	}
}

func describeUnanswered(backends []testedBackend) (reasons []string) {
	var clients []netip.Addr
	probeCount, unansweredCount, idleTime := 0, 0, time.Duration(math.MaxInt64)
	for _, b := range backends {
		if b.probe.IsFailure() || b.probe == api.ProbeNoReply {
			probeCount++
		}
		if b.Unanswered > 0 {
			unansweredCount, idleTime, clients = unansweredCount+b.Unanswered, min(idleTime, b.unansweredIdleTime), append(clients, b.failingClients...)
		}
	}
	if probeCount > 0 {
		reasons = append(reasons, fmt.Sprintf("%s did not answer a probe from this node.", english.FormatCount(probeCount, "backend")))
	}
	if unansweredCount > 0 {
		slices.SortFunc(clients, netip.Addr.Compare)
		reasons = append(reasons, fmt.Sprintf("Conntrack has %s, from %s; the latest began %s ago.",
			english.FormatCount(unansweredCount, "unanswered connection"), joinFirst(formatAll(slices.Compact(clients)), maxNamedItems), max(idleTime, time.Second)))
	}
	return reasons
}

func (d *diagnosis) diagnoseLostPackets() {
	if d.lostCount == 0 {
		return
	}
	d.addFinding(api.Finding{
		Cause:   api.CauseUnanswered,
		Summary: fmt.Sprintf("Connections to %s get no reply: a NetworkPolicy or firewall drops them on this node, or it has no route to the backends.", d.view.Name),
		Reasons: []string{fmt.Sprintf("In %s, Sluice forwarded %s for which conntrack created no entry.", d.Watch, english.FormatCount(d.lostCount, "SYN")), d.suggestPolicyCheck()},
	})
}

// describeNoFault says how far the backends were tested.
func (d *diagnosis) describeNoFault(ports []*portBackends) api.Finding {
	total, workingCount, probedCount := 0, 0, 0
	for _, p := range ports {
		total, workingCount = total+len(p.all), workingCount+len(p.working)
		for _, b := range p.working {
			if b.hasAcceptedProbe() {
				probedCount++
			}
		}
	}
	prefix := fmt.Sprintf("Connections to %s are forwarded", d.view.Name)
	switch {
	case probedCount > 0:
		finding := api.Finding{
			Cause:   api.CauseNone,
			Summary: fmt.Sprintf("%s, and %s answered a probe from this node.", prefix, describeBackendCount(probedCount, total)),
			Reasons: []string{"A NetworkPolicy may still drop a pod's connections. To see that, run this on the client's node while the client connects."},
		}
		if probedCount < total {
			finding.Cause, finding.Reasons = api.CauseNotTested, append(finding.Reasons, "The others were not probed, or ignore an empty datagram.")
		}
		return finding
	case workingCount > 0:
		return api.Finding{
			Cause:   api.CauseNotTested,
			Summary: fmt.Sprintf("%s, and %s answered earlier ones, but no backend was tested now.%s", prefix, describeBackendCount(workingCount, total), d.suggestProbe()),
			Reasons: d.describeWatch(),
		}
	}
	return api.Finding{Cause: api.CauseNotTested, Summary: prefix + ", but no backend was tested." + d.suggestProbe(), Reasons: d.describeWatch()}
}

func (d *diagnosis) describeWatch() []string {
	switch {
	case d.watchedFor > 0 && d.hasConntrack:
		return []string{fmt.Sprintf("Conntrack has no unanswered connection, and saw no refused one in %s.", d.watchedFor)}
	case d.hasConntrack:
		return []string{"Conntrack has no unanswered connection. Refused ones were not watched for."}
	}
	return nil
}

func (d *diagnosis) suggestProbe() string {
	if d.isOffline || d.ProbeTimeout > 0 || len(d.backends) == 0 {
		return ""
	}
	return " Add --probe."
}

func describeBackends(backends []testedBackend) string {
	descriptions := make([]string, len(backends))
	for i, b := range backends {
		descriptions[i] = b.FormatAddress()
		if b.Pod != "" {
			descriptions[i] += " (pod " + b.Pod + ")"
		}
	}
	return joinFirst(descriptions, maxNamedItems)
}

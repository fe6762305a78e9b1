package query

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/intstr"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/source"
)

const (
	maxFindings = 10
	// maxNamedItems bounds the backends, nodes or clients that one line of a finding names.
	maxNamedItems = 3
)

// diagnosis derives the findings of an explanation. This file has those that follow from the plan.
type diagnosis struct {
	*explainContext
	*evidence
	frontends []api.FrontendExplanation // by the index of claims
	spec      *source.ServiceSpec       // nil if unknown

	findings     []api.Finding
	countByCause map[api.Cause]int
}

// listFindings returns at least one finding, the most severe first.
func (d *diagnosis) listFindings() []api.Finding {
	d.countByCause = map[api.Cause]int{}
	for i, claim := range d.claims {
		d.diagnoseFrontend(claim, &d.frontends[i])
	}
	ports := d.groupBackendsByPort()
	for _, port := range ports {
		d.diagnoseBackends(port)
	}
	d.diagnoseLostPackets()
	if len(d.findings) == 0 {
		d.diagnoseFrontendProbes()
	}
	if len(d.findings) == 0 {
		d.addFinding(d.describeNoFault(ports))
	}
	slices.SortStableFunc(d.findings, func(a, b api.Finding) int { return a.Cause.Compare(b.Cause) })
	return d.findings[:min(len(d.findings), maxFindings)]
}

// addFinding ignores a repetition, such as for the second IP family.
func (d *diagnosis) addFinding(finding api.Finding) {
	if d.countByCause[finding.Cause] < maxFindings && !slices.ContainsFunc(d.findings, func(f api.Finding) bool { return f.Summary == finding.Summary }) {
		d.findings = append(d.findings, finding)
		d.countByCause[finding.Cause]++
	}
}

func (d *diagnosis) diagnoseFrontend(c planner.Claim, frontend *api.FrontendExplanation) {
	if c.Winner != c.Frontend {
		d.addFinding(api.Finding{
			Cause:   api.CauseConflict,
			Summary: fmt.Sprintf("Connections to %s do not reach %s: Service %s has %s, and takes precedence.", c.Key, c.Owner, c.Winner.Owner, c.Winner.Key),
			Reasons: []string{fmt.Sprintf("Give one of the two Services another %s or port.", c.Kind)},
		})
	}
	if len(frontend.Kernel.Differences) > 0 {
		d.addFinding(api.Finding{
			Cause:   api.CauseDrift,
			Summary: fmt.Sprintf("Connections to %s may fail: the kernel's rules differ from the plan.", d.view.Name),
			Reasons: []string{"`sluice status` shows a failed write, and `sluice verify` each difference."},
		})
	}
	for _, treatment := range frontend.Treatments {
		switch {
		case d.From.IsValid() && !c.AllowsSource(d.From):
			d.addFinding(api.Finding{
				Cause: api.CauseSourceRanges, Fields: []string{"spec.loadBalancerSourceRanges"},
				Summary: fmt.Sprintf("Connections from %s to %s are dropped: it is outside spec.loadBalancerSourceRanges.", d.From, c.Addr),
			})
		case treatment.Verdict == model.Drop.String():
			d.addFinding(d.describeNoLocalEndpoints(c.Kind, treatment.Endpoints))
		case treatment.Verdict != model.Reject.String():
		case len(treatment.Endpoints) > 0:
			d.addFinding(d.describeUnreadyEndpoints(treatment.Endpoints))
		case !d.view.HasEndpoints(c.Family()):
			d.addFinding(d.describeNoEndpoints(c.Family()))
		case d.countByCause[api.CausePortNotOffered] < maxFindings:
			d.addFinding(d.describeMissingPort(c.Frontend))
		}
	}
}

func (d *diagnosis) describeNoEndpoints(family netutil.IPFamily) api.Finding {
	finding := api.Finding{Cause: api.CauseNoEndpoints}
	prefix := fmt.Sprintf("Connections to %s are rejected: it has no endpoints", d.view.Name)
	switch {
	case d.view.HasEndpoints(netutil.IPv4) || d.view.HasEndpoints(netutil.IPv6):
		finding.Summary = fmt.Sprintf("%s connections to %s are rejected: it has no endpoints in that family, so check spec.ipFamilies.", family, d.view.Name)
		finding.Fields = []string{"spec.ipFamilies"}
	case d.view.Split != nil:
		finding.Summary = fmt.Sprintf("%s, because no member of its annotation %s has any.", prefix, model.SplitAnnotation)
		finding.Fields = []string{fmt.Sprintf("metadata.annotations[%s]", model.SplitAnnotation)}
	case d.isOffline:
		finding.Summary = prefix + " in these manifests."
		finding.Reasons = []string{"In a cluster, Kubernetes writes EndpointSlices for the pods that match spec.selector."}
	case d.spec == nil:
		finding.Summary = prefix + ", because spec.selector matches no running pod, or it has no selector and no EndpointSlice."
		finding.Fields = []string{"spec.selector"}
	case d.spec.Selector == "":
		finding.Summary = prefix + ", because it has no spec.selector, and no EndpointSlice lists any."
		finding.Fields = []string{"spec.selector"}
		finding.Reasons = []string{fmt.Sprintf("Add a selector, or an EndpointSlice with the label kubernetes.io/service-name=%s.", d.view.Name.Name)}
	default:
		finding.Summary = fmt.Sprintf("%s, because spec.selector (%s) matches no running pod.", prefix, d.spec.Selector)
		finding.Fields = []string{"spec.selector"}
		finding.Reasons = []string{fmt.Sprintf("Compare it with the output of: kubectl -n %s get pods --show-labels", d.view.Name.Namespace)}
	}
	return finding
}

func (d *diagnosis) describeUnreadyEndpoints(endpoints []api.Endpoint) api.Finding {
	finding := api.Finding{Cause: api.CauseNoReadyEndpoints, Summary: fmt.Sprintf("Connections to %s are rejected: ", d.view.Name)}
	if slices.ContainsFunc(endpoints, func(e api.Endpoint) bool { return e.State != "terminating" }) {
		finding.Summary += "no endpoint is ready, so check the pods' readinessProbe."
	} else {
		finding.Summary += "no endpoint is ready, since all are terminating."
	}
	return finding
}

// describeMissingPort is for a Service whose slices have endpoints, but not the frontend's port. The
// EndpointSlice controller writes such slices for pods that lack a named targetPort.
func (d *diagnosis) describeMissingPort(f *model.Frontend) api.Finding {
	path, targetPort := d.findPortSpec(f.Owner.Port)
	finding := api.Finding{Cause: api.CausePortNotOffered, Summary: fmt.Sprintf("Connections to %s are rejected: ", f.Owner)}
	mismatch := fmt.Sprintf("no EndpointSlice has a %s port with the name in %s.name (%q)", f.Protocol, path, f.Owner.Port)
	switch {
	case d.spec == nil || d.view.Split != nil:
		finding.Summary += fmt.Sprintf("the pods have no container port with the name in a targetPort, or %s.", mismatch)
		finding.Fields = []string{path + ".targetPort", path + ".name"}
	case targetPort.Type == intstr.String && d.spec.Selector != "":
		finding.Summary += fmt.Sprintf("%s.targetPort is %q, and no selected pod has a %s container port with that name.", path, targetPort.StrVal, f.Protocol)
		finding.Fields = []string{path + ".targetPort"}
		finding.Reasons = []string{fmt.Sprintf("The selector (%s) does match pods. Set targetPort to the name or number of one of their ports.", d.spec.Selector)}
	default:
		finding.Summary += mismatch + "."
		finding.Fields = []string{path + ".name"}
		finding.Reasons = []string{"A slice's port belongs to the Service port of the same name and protocol, whatever its number and the targetPort."}
	}
	return finding
}

// findPortSpec returns the path of a port's entry in spec.ports, and its targetPort, which is zero if unknown.
func (d *diagnosis) findPortSpec(name string) (path string, targetPort intstr.IntOrString) {
	if d.spec != nil {
		if i := slices.IndexFunc(d.spec.Ports, func(p source.PortSpec) bool { return p.Name == name }); i >= 0 {
			return fmt.Sprintf("spec.ports[%d]", i), d.spec.Ports[i].TargetPort
		}
	}
	return fmt.Sprintf("spec.ports[%d]", slices.IndexFunc(d.view.Ports, func(p model.ServicePort) bool { return p.Name == name })), targetPort
}

func (d *diagnosis) describeNoLocalEndpoints(kind model.Kind, endpoints []api.Endpoint) api.Finding {
	field, subject := "spec."+getPolicyField(kind), fmt.Sprintf("Connections to the ClusterIP of %s", d.view.Name)
	advice := "Set the policy to Cluster, or run a pod on each node that has clients."
	if kind != model.ClusterIP {
		subject = fmt.Sprintf("Connections from outside to %s", d.view.Name)
		advice = "That is as intended if the load balancer checks the healthCheckNodePort. Otherwise set the policy to Cluster."
	}
	finding := api.Finding{
		Cause: api.CauseNoLocalEndpoints, Fields: []string{field},
		Summary: fmt.Sprintf("%s are dropped: %s is Local, and this node has no ready pod.", subject, field),
	}
	var nodes []string
	for _, e := range endpoints {
		if e.Node != "" && e.State == "ready" {
			nodes = append(nodes, e.Node)
		}
	}
	if slices.Sort(nodes); len(nodes) > 0 {
		finding.Reasons = []string{fmt.Sprintf("The ready pods are on %s.", joinFirst(slices.Compact(nodes), maxNamedItems))}
	}
	finding.Reasons = append(finding.Reasons, advice)
	return finding
}

func (d *diagnosis) diagnoseFrontendProbes() {
	var failures []string
	for _, c := range d.claims {
		if result := d.frontendProbes[c.Key]; result.IsFailure() {
			failures = append(failures, fmt.Sprintf("%s: %s", c.Key, result))
		}
	}
	if len(failures) > 0 {
		d.addFinding(api.Finding{
			Cause:   api.CauseFrontendFails,
			Summary: fmt.Sprintf("Connections from this node to %s fail though no backend does: another program's rule or a route intercepts them.", d.view.Name),
			Reasons: []string{"The probes that failed are " + strings.Join(failures, "; ") + "."},
		})
	}
}

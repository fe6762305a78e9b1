package query

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/admin/api"
	"sluice/internal/english"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// findServiceByAddress returns the Service that has addr as a frontend's address, or the zero name.
func (q *Querier) findServiceByAddress(addr netip.Addr) (model.Name, error) {
	names, err := q.listNames(api.Filter{})
	if err != nil {
		return model.Name{}, err
	}
	var byClusterIP, byExternalAddr []model.Name
	err = planner.ForEachService(q.Read, names, func(p *planner.Planner, name model.Name) {
		switch service := p.GetService(name); {
		case service == nil:
		case slices.Contains(service.ClusterIPs, addr):
			byClusterIP = append(byClusterIP, name)
		case slices.Contains(service.ExternalIPs, addr) || slices.Contains(service.LoadBalancerIPs, addr):
			byExternalAddr = append(byExternalAddr, name)
		}
	})
	switch {
	case len(byClusterIP) > 0:
		return byClusterIP[0], err
	case len(byExternalAddr) == 1:
		return byExternalAddr[0], err
	case len(byExternalAddr) > 1:
		return model.Name{}, fmt.Errorf("the Services %s share %s; add a port", joinTruncated(formatAll(byExternalAddr)), addr)
	}
	return model.Name{}, err
}

// explainUnmatched explains an address that has no frontend, and lists the Services that have it as an endpoint.
func (q *Querier) explainUnmatched(ctx context.Context, key netutil.Key, fallback planner.Fallback) (*api.Explanation, error) {
	ports, err := q.listPortsLeadingTo(ctx, key)
	if err != nil {
		return nil, err
	}
	e := &api.Explanation{EndpointOf: ports}
	if key.Port != 0 || len(ports) == 0 {
		var note string
		e.Verdict, note = describeFallback(key, fallback)
		e.Notes, e.Findings = []string{note}, []api.Finding{{Cause: api.CauseNoFrontend, Summary: note}}
	}
	if len(ports) > 0 {
		e.Findings = append(e.Findings, api.Finding{Cause: api.CauseNotTested, Summary: describeEndpointOf(key.Addr, ports)})
	}
	return e, nil
}

func describeFallback(key netutil.Key, fallback planner.Fallback) (verdict, description string) {
	prefix := fmt.Sprintf("No frontend matches %s. ", key)
	switch {
	case key.Port == 0:
		prefix = fmt.Sprintf("No frontend or endpoint has the address %s; for a NodePort, add the port. ", key.Addr)
	case key.Protocol == 0:
		prefix = fmt.Sprintf("No frontend matches %s. ", netip.AddrPortFrom(key.Addr, key.Port))
	}
	switch fallback {
	case planner.UnknownPort:
		return model.Reject.String(), prefix + "The address is a ClusterIP whose Service has no such port, so the connection is rejected."
	case planner.Unassigned:
		return model.Drop.String(), prefix + "The address is in a ServiceCIDR but belongs to no Service, so the connection is dropped."
	}
	return "untouched", prefix + "Sluice leaves the connection alone, and it is routed like any other."
}

// listPortsLeadingTo returns the Service ports that have key's address as an endpoint, and its port unless that is 0.
func (q *Querier) listPortsLeadingTo(ctx context.Context, key netutil.Key) ([]api.Port, error) {
	views, err := q.listViews(api.Filter{})
	if err != nil {
		return nil, err
	}
	owners, err := q.findServicesByEndpoint(listEndpointSources(views...), []netip.Addr{key.Addr})
	if err != nil {
		return nil, err
	}
	isOwner := map[model.Name]bool{}
	for _, name := range owners[key.Addr] {
		isOwner[name] = true
	}
	ports, err := q.listNamedPorts(ctx, slices.DeleteFunc(views, func(v planner.ServiceView) bool {
		return !slices.ContainsFunc(listEndpointSources(v), func(name model.Name) bool { return isOwner[name] })
	}))
	for i := range ports {
		ports[i].Endpoints = slices.DeleteFunc(ports[i].Endpoints, func(e api.Endpoint) bool {
			return e.Address.Addr() != key.Addr || key.Port != 0 && e.Address.Port() != 0 && e.Address.Port() != key.Port
		})
	}
	return slices.DeleteFunc(ports, func(p api.Port) bool { return len(p.Endpoints) == 0 }), err
}

func describeEndpointOf(addr netip.Addr, ports []api.Port) string {
	var services []string
	for _, port := range ports {
		services = append(services, port.Namespace+"/"+port.Name)
	}
	services = slices.Compact(services)
	subject := addr.String()
	if pod := ports[0].Endpoints[0].Pod; pod != "" && !slices.ContainsFunc(ports, func(p api.Port) bool { return p.Endpoints[0].Pod != pod }) {
		subject += " (pod " + pod + ")"
	}
	return fmt.Sprintf("%s is an endpoint of %s: %s.", subject, english.FormatCount(len(services), "Service"), joinTruncated(services))
}

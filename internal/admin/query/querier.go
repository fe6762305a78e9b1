// Package query computes the admin API's responses from the planner's state, and from what the node has seen of the traffic.
package query

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/admin/api"
	"sluice/internal/dataplane"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/source"
)

// Querier is a plan, and what else is known of the node that carries it out.
type Querier struct {
	Read               planner.Reader
	FetchDetails       func(context.Context, source.DetailsQuery) (source.Details, error)
	Relayed            bool // connections pass through the process
	LocalhostNodePorts bool

	// Without an agent, these are zero.
	GetInterfaceTo func(client netip.Addr) string
	Check          func(context.Context, netutil.Key) api.Kernel
	Evidence       func(backend netip.AddrPort) string // for its ejection
	NodeTraffic    *NodeTraffic
}

// NodeTraffic describes how the connections of a running data plane can be observed.
type NodeTraffic struct {
	Features dataplane.Features
	// SumConnections returns a running total of the connections that some frontends have forwarded.
	SumConnections func(ctx context.Context, frontends map[netutil.Key]bool) (uint64, error)
}

// Offline returns the node that a policy and some objects would make. details may be nil.
func Offline(policy planner.Config, objects model.Update, details source.Details) *Querier {
	policy.Families = []netutil.IPFamily{netutil.IPv4, netutil.IPv6}
	if objects.Node != nil {
		objects.Host = &model.Host{Addrs: slices.Clone(objects.Node.IPs)}
		if ip := policy.NodeIP; ip.IsValid() && !ip.IsUnspecified() {
			objects.Host.Addrs = append(objects.Host.Addrs, ip)
		}
	}
	plannerState := planner.New(policy)
	plannerState.HandleUpdate(objects)
	plannerState.ComputeDelta()
	return &Querier{
		Read:         func(read func(*planner.Planner)) error { read(plannerState); return nil },
		FetchDetails: func(context.Context, source.DetailsQuery) (source.Details, error) { return details, nil },
	}
}

// listNames returns the names of the selected Services, sorted. It fails if f has a name that no Service has.
func (q *Querier) listNames(f api.Filter) (names []model.Name, err error) {
	err = q.Read(func(p *planner.Planner) {
		names = []model.Name{model.Name(f)}
		if f.Namespace == "" || f.Name == "" {
			names = p.ListServiceNames()
		}
		names = slices.DeleteFunc(names, func(name model.Name) bool { return !f.Matches(name) || f.Name != "" && p.GetService(name) == nil })
	})
	switch {
	case err != nil || len(names) > 0 || f.Name == "":
	case slices.Contains(kindPrefixes, f.Namespace): // it was kubectl's svc/NAME, and not a namespace
		return q.listNames(api.Filter{Name: f.Name})
	default:
		err = newNotFoundError("this node knows no Service %q; the API server sends it none that is headless or has a service-proxy-name label", f)
	}
	slices.SortFunc(names, model.Name.Compare)
	return names, err
}

// ResolveService returns the one Service that f names. Without a namespace, that is
// the only one with the name, or else the one in the default namespace.
func (q *Querier) ResolveService(f api.Filter) (model.Name, error) {
	names, err := q.listNames(f)
	if err != nil {
		return model.Name{}, err
	}
	if len(names) == 1 {
		return names[0], nil
	}
	var namespaces []string
	for _, name := range names {
		if name.Namespace == "default" {
			return name, nil
		}
		namespaces = append(namespaces, name.Namespace)
	}
	return model.Name{}, fmt.Errorf("the namespaces %s each have a Service %q; select one with -n", joinTruncated(namespaces), f.Name)
}

// listViews returns the selected Services in the order of their names.
func (q *Querier) listViews(f api.Filter) ([]planner.ServiceView, error) {
	names, err := q.listNames(f)
	if err != nil {
		return nil, err
	}
	return q.readViews(names)
}

func (q *Querier) readViews(names []model.Name) ([]planner.ServiceView, error) {
	views := make([]planner.ServiceView, 0, len(names))
	err := planner.ForEachService(q.Read, names, func(p *planner.Planner, name model.Name) {
		if view, ok := p.GetServiceView(name); ok {
			views = append(views, view)
		}
	})
	return views, err
}

func newNotFoundError(format string, args ...any) error {
	return api.NotFoundError(fmt.Sprintf(format, args...))
}

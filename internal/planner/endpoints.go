package planner

import (
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// GetOwnSlices returns the EndpointSlices that name a Service. The list is valid only under the planner's lock.
func (p *Planner) GetOwnSlices(name model.Name) []*model.EndpointSlice {
	if e := p.entries[name]; e != nil && e.service != nil {
		return e.slices
	}
	return nil
}

// HasEndpoints reports whether the view has an endpoint in family, whatever its state and ports.
func (v ServiceView) HasEndpoints(family netutil.IPFamily) bool {
	return slices.ContainsFunc(v.slices, func(s *model.EndpointSlice) bool { return s.Family == family && len(s.Endpoints) > 0 })
}

package agent

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/admin/query"
	"sluice/internal/dataplane"
	"sluice/internal/linux/conntrack"
	"sluice/internal/linux/rtnetlink"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/observability/servicestats"
	"sluice/internal/planner"
	"sluice/internal/version"
)

// adminHandler implements admin.Agent. Its methods run on the HTTP server's goroutines.
type adminHandler struct {
	query.Querier
	agent   *agent
	started time.Time
}

func newAdminHandler(a *agent) *adminHandler {
	h := &adminHandler{agent: a, started: time.Now()}
	h.Querier = query.Querier{
		Read: a.reconciler.ReadPlanner, Relayed: a.selection.IsRelayed(), LocalhostNodePorts: a.cfg.LocalhostNodePorts[netutil.IPv4],
		GetInterfaceTo: rtnetlink.GetInterfaceTo, Check: h.checkFrontend, Evidence: h.getEvidence, FetchDetails: a.source.FetchDetails,
		NodeTraffic: &query.NodeTraffic{Features: a.selection.Main.GetFeatures(), SumConnections: a.serviceStats.SumConnections},
	}
	return h
}

func (h *adminHandler) Status(ctx context.Context) (*api.Status, error) {
	a := h.agent
	s := &api.Status{
		Version: version.Get().GitVersion, Node: a.cfg.Policy.NodeName, Started: h.started,
		Mode: string(a.selection.Mode), Reason: a.selection.Reason, Source: a.source.Name(),
		Progress: a.status.GetProgress(), Ejections: h.listEjections(), Freshness: h.getFreshness(),
	}
	s.FasterMode = a.selection.SuggestFasterMode(ctx, a.cfg)
	for _, family := range a.selection.Families {
		s.Families = append(s.Families, family.String())
	}
	if err := a.failover.Err(); err != nil {
		s.FailoverFault = err.Error()
	}
	s.Flows, s.FlowCache = h.readFlows(ctx), h.getFlowCacheStatus()
	var err error
	s.Summary, err = h.Summarize()
	s.Ready = err == nil && !s.LastChange.Time.IsZero()
	if s.Ready {
		s.Tables = a.tables.readTables(ctx)
	}
	return s, nil
}

func (h *adminHandler) CheckReady(context.Context) error { return h.agent.checkReady() }

func (*adminHandler) GetArgs(context.Context) ([]string, error) { return os.Args[1:], nil }

func (h *adminHandler) GetFreshness(context.Context) (api.Freshness, error) {
	return h.getFreshness(), nil
}

func (h *adminHandler) getFreshness() api.Freshness {
	freshness := api.Freshness{DataAgeSeconds: h.agent.source.DataAge().Seconds()}
	for _, fault := range h.agent.source.Faults() {
		freshness.SourceFaults = append(freshness.SourceFaults, api.ErrorStatus{Time: fault.Since, Message: fault.Err.Error()})
	}
	return freshness
}

func (h *adminHandler) readFlows(ctx context.Context) api.Flows {
	if own, err := h.agent.serviceStats.Flows(ctx); err == nil && own.Limit > 0 {
		own.Table = string(h.agent.selection.Mode)
		return own
	}
	used, _ := conntrack.ReadSysctl("count")
	limit, err := conntrack.ReadSysctl("max")
	if err != nil {
		return api.Flows{}
	}
	return api.Flows{Table: "conntrack", Used: int(used), Limit: int(limit)}
}

func (h *adminHandler) getFlowCacheStatus() *dataplane.FlowCacheStatus {
	cache := h.agent.selection.Main.GetFeatures().FlowCache
	if cache == nil {
		return nil
	}
	status, err := cache.GetCacheStatus()
	if err != nil {
		slog.Error("Could not read the flow cache's status", "err", err)
	}
	return status
}

func (h *adminHandler) Traffic(ctx context.Context, detail model.Name) (*servicestats.Report, error) {
	var err error
	if detail.Name != "" {
		if detail, err = h.ResolveService(api.Filter(detail)); err != nil {
			return nil, err
		}
	}
	return h.agent.serviceStats.Report(ctx, detail)
}

func (h *adminHandler) Verify(ctx context.Context) (*api.Verification, error) {
	v := &api.Verification{Mode: string(h.agent.selection.Mode)}
	differences, err := h.agent.reconciler.CompareWithKernel(ctx, func(p *planner.Planner) ([]string, error) {
		v.Frontends = p.CountFrontends()
		return h.agent.selection.Inspector().Verify(ctx, p.BuildPlan())
	})
	v.Differences, v.LastRepair = append([]string{}, differences...), h.agent.status.GetProgress().LastRepair
	for _, rules := range h.agent.migrator.findNewRules(ctx) {
		v.Differences = append(v.Differences, "kube-proxy has written after the take-over: "+rules)
	}
	return v, err
}

func (h *adminHandler) checkFrontend(ctx context.Context, key netutil.Key) api.Kernel {
	differences, err := h.agent.reconciler.CompareWithKernel(ctx, func(p *planner.Planner) ([]string, error) {
		if f := p.GetFrontend(key); f != nil {
			return h.agent.selection.Inspector().VerifyFrontend(ctx, f)
		}
		return nil, errors.New("the frontend has been deleted")
	})
	if err != nil {
		return api.Kernel{Unchecked: err.Error()}
	}
	return api.Kernel{Agrees: len(differences) == 0, Differences: differences}
}

func (h *adminHandler) listEjections() (ejections []api.Ejection) {
	for _, e := range h.agent.failover.ListEjections() {
		ejections = append(ejections, api.Ejection{
			Backend: e.Backend, Services: formatNames(e.Services), Since: e.Since, Trial: e.ExpiresAt, Evidence: e.Evidence,
		})
	}
	return ejections
}

func (h *adminHandler) getEvidence(backend netip.AddrPort) string {
	for _, e := range h.agent.failover.ListEjections() {
		if e.Backend == backend {
			return e.Evidence
		}
	}
	return "it does not answer"
}

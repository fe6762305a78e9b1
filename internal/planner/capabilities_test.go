package planner_test

import (
	"net/netip"
	"testing"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
)

func TestUnsupportedSCTPPortGetsAWarning(t *testing.T) {
	for _, lacksSCTP := range []bool{false, true} {
		config, update := plannertest.Policy(), plannertest.Start()
		config.Capabilities.LacksSCTP = lacksSCTP
		update.Services.Set = []*model.Service{{
			Name: model.Name{Namespace: "ns", Name: "web"}, ClusterIPs: []netip.Addr{netip.MustParseAddr("10.96.0.1")},
			Ports: []model.ServicePort{{Name: "tcp", Protocol: netutil.TCP, Port: 80}, {Name: "sctp", Protocol: netutil.SCTP, Port: 81}},
		}}
		p := planner.New(config)
		p.HandleUpdate(update)
		warnings := p.ComputeDelta().Warnings
		if isReported := len(warnings) == 1 && warnings[0].Reason == "UnsupportedProtocol"; isReported != lacksSCTP {
			t.Errorf("with LacksSCTP %t, the warnings are %+v", lacksSCTP, warnings)
		}
	}
}

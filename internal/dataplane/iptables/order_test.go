//go:build linux

package iptables

import (
	"testing"

	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/test/framework/sandbox"
)

func TestJumpsTakeThePositionOfKubeProxys(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		xtablestest.AddKubeProxyJumps(t, tool)
		sandbox.Must(d.FullSync(t.Context(), newPlan()))
		xtablestest.ExpectJumpOrder(t, tool, chainTranslate, chainMasquerade, chainRefuse)

		xtablestest.Shell(t, tool, "ipt -t nat -D POSTROUTING "+masqueradeJump+"; ipt -t nat -I POSTROUTING "+masqueradeJump)
		sandbox.Must(d.FullSync(t.Context(), newPlan()))
		xtablestest.ExpectJumpOrder(t, tool, chainTranslate, chainMasquerade, chainRefuse)
	})
}

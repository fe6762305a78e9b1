package nodeaddress

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"testing"

	"sluice/internal/linux/rtnetlink"
	"sluice/test/framework/sandbox"
)

func TestDisabledIPv6CountsAsMissing(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		for value, expected := range map[string]bool{"0": true, "1": false} {
			sandbox.RequireNoError(t, os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte(value), 0o644))
			if rtnetlink.HasIPv6() != expected {
				t.Errorf("with disable_ipv6=%s, HasIPv6 is not %t", value, expected)
			}
		}
	})
}

func TestOnlyRelevantRoutesAreKept(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		const script = `
			ip link add eth0 type veth peer name kube-ipvs0; ip link set eth0 up; ip link set kube-ipvs0 up
			ip address add 192.0.2.1/24 dev eth0
			ip route add default dev eth0
			ip route add 10.110.0.0/24 dev eth0 table 7
			ip route add local 203.0.113.0/28 dev eth0

			ip route add blackhole 10.111.0.0/24
			ip route add 10.244.0.0/24 dev eth0
			ip route add local 0.0.0.0/0 dev lo table 100
			ip route add local 10.96.0.1 dev lo proto 85
			ip route add local 10.96.0.2 dev lo proto 83
			ip route add local 10.96.0.3 dev kube-ipvs0
			ip address add fd00:96::1/128 dev kube-ipvs0 nodad`
		if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		scope := []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12"), netip.MustParsePrefix("fd00:96::/108")}
		routes := sandbox.Must(listRoutes(scope, &rtnetlink.IPVSLinkCache{})).toRecord()
		if got, expected := fmt.Sprint(routes.Unicast, routes.Local), "[10.110.0.0/24] [203.0.113.0/28]"; got != expected {
			t.Errorf("unicast and local routes are %s, expected %s", got, expected)
		}
	})
}

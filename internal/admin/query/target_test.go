package query

import (
	"net/netip"
	"testing"
)

func FuzzTargetReadsBack(f *testing.F) {
	for _, text := range []string{"default/web", "default/web:http", "10.96.0.1:80", "[fd00::1%eth0]:53/UDP", "[::ffff:10.0.0.1]:1/sctp", "a/b/c", "/", "web.shop.svc.:80", "fd00::1"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		first, err := parseTarget(text, "")
		if err != nil {
			return
		}
		written := first.service.String() + ":" + first.port
		if key := first.key; key.Addr.IsValid() && key.Port == 0 {
			written = key.Addr.String()
		} else if key.Addr.IsValid() {
			written = netip.AddrPortFrom(key.Addr, key.Port).String()
			if key.Protocol != 0 {
				written += "/" + key.Protocol.String()
			}
		}
		if second, err := parseTarget(written, ""); err != nil || second != first {
			t.Errorf("%+v, written as %q, is read as %+v, %v", first, written, second, err)
		}
	})
}

package netutil_test

import (
	"fmt"
	"testing"

	"sluice/internal/netutil"
)

// check compares the value, or else the error.
func check[T fmt.Stringer](t *testing.T, parse func(string) (T, error), cases map[string]string) {
	t.Helper()
	for text, expected := range cases {
		value, err := parse(text)
		got := value.String()
		if err != nil {
			got = err.Error()
		}
		if got != expected {
			t.Errorf("%q gives %s, expected %s", text, got, expected)
		}
	}
}

func TestAddr(t *testing.T) {
	check(t, netutil.ParseAddrSloppy, map[string]string{
		"010.096.0.1":      "10.96.0.1", // decimal, not octal
		"::ffff:10.96.0.1": "10.96.0.1",
		"FD00:0::1":        "fd00::1",
		"None":             `"None" is not an IP address`,
		"fe80::1%eth0":     `"fe80::1%eth0" is not an IP address`,
	})
}

func TestPrefix(t *testing.T) {
	check(t, netutil.ParsePrefixSloppy, map[string]string{
		"\t010.1.2.3/8\n":     "10.0.0.0/8",
		"::ffff:10.0.0.0/104": "10.0.0.0/8",
		"fd00::1/64":          "fd00::/64",
		"10.0.0.1":            `"10.0.0.1" is not a CIDR`,
		"10.0.0.0/33":         `"10.0.0.0/33" is not a CIDR`,
	})
}

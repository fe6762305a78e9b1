package top

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/observability/servicestats"
)

var fakeBackend = netip.MustParseAddrPort("10.0.0.1:80")

// fakeAgent has 5,000 Services, the Nth of which gets N connections between two readings, which are two seconds apart.
type fakeAgent struct{ readingCount, lookupCount uint64 }

func (a *fakeAgent) Traffic(_ context.Context, detail model.Name) (*servicestats.Report, error) {
	a.readingCount++
	r := &servicestats.Report{Time: time.Unix(2*int64(a.readingCount), 0), Selected: detail}
	for n := range uint64(5000) {
		totals := servicestats.Totals{Connections: 1e15 + n*a.readingCount, Rejections: n % 2 * a.readingCount, Drops: 4 * a.readingCount}
		r.Services = append(r.Services, servicestats.Service{Name: fmt.Sprintf("a-namespace-with-a-long-name/and-a-service-with-one-%d", n), Totals: totals})
	}
	if detail.Name != "" {
		r.Backends = []servicestats.Backend{{Address: fakeBackend, Connections: 10 * a.readingCount, InUse: true}}
	}
	return r, nil
}

func (*fakeAgent) WatchActivity(context.Context, api.ActivityRequest) (*api.Activity, error) {
	return &api.Activity{
		Backends: map[netip.AddrPort]api.Failures{fakeBackend: {Refused: 6, Unanswered: 7}},
		Clients:  []api.ClientActivity{{Address: fakeBackend.Addr(), New: 40, Open: 9}},
	}, nil
}

func (a *fakeAgent) FindOwners(context.Context, api.OwnersRequest) (map[netip.Addr]api.Owner, error) {
	a.lookupCount++
	return map[netip.Addr]api.Owner{fakeBackend.Addr(): {Namespace: "shop", Pod: "web-0"}}, nil
}

func TestKeysAndRatesOnASmallScreen(t *testing.T) {
	agent := &fakeAgent{}
	w, v, escapes := NewWatch(agent, 0), &view{}, regexp.MustCompile("\x1b\\[[0-9]*m")
	for _, step := range []struct {
		keys     []string
		expected string
	}{
		{nil, "\x1b\\[7ma-namespace.*~.*one-4999 +2500 +0.5 +2.0 +0 +0 +0 +1000T\x1b"},
		{[]string{pageDown, down}, "\x1b\\[7m.*one-4977 .*\n.*q quit"},
		{[]string{"G"}, "\x1b\\[7m.*one-0 +0 "},
		{[]string{"/", "-", "4", "2", "x", backspace, "q", backspace, enter}, "CONNS.*\n.*one-4299 (?s:.*)filter: -42"},
		{[]string{enter}, "one-4299: 2150 connections/s.*\n.*BACKEND.*\n.*10.0.0.1:80 +web-0 +5.0 +3.0 +7 +[0-9]+ +yes"},
		{nil, "10.0.0.1:80 +web-0"},
		{[]string{"c"}, "CLIENT.*\n.*10.0.0.1 +shop/web-0 +20 +9"},
		{[]string{escape, escape, escape, "s", "s"}, "CONNS.*\n.*one-0 (?s:.*)sort: name"},
	} {
		for _, key := range step.keys {
			if !v.handleKey(key, 24) {
				t.Fatalf("%q quits", key)
			}
		}
		if v.sample, v.err = w.ReadSample(t.Context(), v.selection, 2*time.Second); v.err != nil {
			t.Fatal(v.err)
		}
		lines := v.render(80, 24)
		if text := strings.Join(lines, "\n"); len(lines) != 24 || !regexp.MustCompile(step.expected).MatchString(text) {
			t.Errorf("after %q, expected %q:\n%s", step.keys, step.expected, text)
		}
		for _, line := range lines {
			if utf8.RuneCountInString(escapes.ReplaceAllString(line, "")) > 80 {
				t.Errorf("too wide: %q", line)
			}
		}
	}
	if agent.lookupCount != 2 {
		t.Errorf("names were looked up %d times, expected once for the backends and once for the clients", agent.lookupCount)
	}
	if v.handleKey("q", 24) {
		t.Error("q does not quit")
	}
}

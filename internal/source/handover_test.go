package source

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"sluice/internal/model"
)

// channelSource forwards the batches of a test.
type channelSource struct {
	Source
	batches chan model.Batch[model.Service]
}

func (s channelSource) Run(ctx context.Context, updates chan<- *model.Update) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case batch := <-s.batches:
			Send(ctx, updates, model.Update{Services: batch})
		}
	}
}

func TestHandover(t *testing.T) {
	type batch = model.Batch[model.Service]
	name := model.Name{Namespace: "default", Name: "web"}
	served := batch{Set: []*model.Service{{Name: name, HealthCheckPort: 31000}}}
	moved := batch{Set: []*model.Service{{Name: name, Skip: model.OtherProxy}}}
	relisted := batch{Set: moved.Set, IsSnapshot: true}
	// Batches are 10 s apart, and a handover lasts 25 s.
	for title, test := range map[string]struct {
		batches  []batch
		expected string
	}{
		"never served":         {[]batch{moved}, "0s:skipped "},
		"moved":                {[]batch{served, moved}, "0s:port=31000 10s:port=0 35s:skipped "},
		"updated meanwhile":    {[]batch{served, moved, relisted}, "0s:port=31000 10s:port=0 20s:port=0 35s:skipped "},
		"moved during outage":  {[]batch{served, relisted}, "0s:port=31000 10s:port=0 35s:skipped "},
		"moved back":           {[]batch{served, moved, served}, "0s:port=31000 10s:port=0 20s:port=31000 "},
		"deleted meanwhile":    {[]batch{served, moved, {Deleted: []model.Name{name}}}, "0s:port=31000 10s:port=0 "},
		"absent from snapshot": {[]batch{served, {IsSnapshot: true}, moved}, "0s:port=31000 20s:skipped "},
	} {
		synctest.Test(t, func(t *testing.T) {
			inner, updates, start := channelSource{batches: make(chan batch)}, make(chan *model.Update, 10), time.Now()
			go func() { _ = WithHandover(inner, 25*time.Second).Run(t.Context(), updates) }()
			for _, b := range test.batches {
				inner.batches <- b
				time.Sleep(10 * time.Second)
			}
			time.Sleep(time.Minute)
			var got strings.Builder
			for range len(updates) {
				update := <-updates
				for _, service := range update.Services.Set {
					state := fmt.Sprint("port=", service.HealthCheckPort)
					if service.Skip != model.Served {
						state = "skipped"
					}
					fmt.Fprintf(&got, "%s:%s ", update.ReceivedAt.Sub(start), state)
				}
			}
			if got.String() != test.expected {
				t.Errorf("%s: got %q, expected %q", title, got.String(), test.expected)
			}
		})
	}
}

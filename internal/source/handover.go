package source

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	"sluice/internal/model"
)

// WithHandover returns a source that keeps a Service for period after its label has given it to
// another proxy, which may take that long to write its rules. Its endpoints are still followed.
func WithHandover(inner Source, period time.Duration) Source { return &handoverSource{inner, period} }

type handoverSource struct {
	Source
	period time.Duration
}

func (s *handoverSource) Run(ctx context.Context, updates chan<- *model.Update) error {
	received, result := make(chan *model.Update), make(chan error, 1)
	go func() { result <- s.Source.Run(ctx, received) }()
	tracker := handoverTracker{period: s.period, served: map[model.Name]*model.Service{}}
	for {
		var expiry <-chan time.Time
		if len(tracker.handovers) > 0 {
			expiry = time.After(time.Until(tracker.handovers[0].endsAt))
		}
		select {
		case err := <-result:
			return err
		case update := <-received:
			update.Services = tracker.filterBatch(update.Services)
			select {
			case updates <- update:
			case <-ctx.Done():
			}
		case <-expiry:
			Send(ctx, updates, model.Update{Services: tracker.endOldestHandover()})
		}
	}
}

// handover is a Service that is still served, although another proxy has it now.
type handover struct {
	retained, current *model.Service
	endsAt            time.Time
}

type handoverTracker struct {
	period    time.Duration
	served    map[model.Name]*model.Service // without those in handovers
	handovers []handover                    // the oldest first
}

// filterBatch replaces each Service that has just moved to another proxy by its last served version.
func (t *handoverTracker) filterBatch(batch model.Batch[model.Service]) model.Batch[model.Service] {
	for _, name := range batch.Deleted {
		t.forgetService(name)
	}
	if batch.IsSnapshot {
		t.forgetAbsent(batch.Set)
	}
	batch.Set = slices.Clone(batch.Set)
	for i, service := range batch.Set {
		batch.Set[i] = t.filterService(service)
	}
	return batch
}

func (t *handoverTracker) filterService(service *model.Service) *model.Service {
	if service.Skip != model.OtherProxy {
		t.forgetService(service.Name)
		t.served[service.Name] = service
		return service
	}
	if i := slices.IndexFunc(t.handovers, func(h handover) bool { return h.current.Name == service.Name }); i >= 0 {
		return t.handovers[i].retained
	}
	previous := t.served[service.Name]
	if previous == nil {
		return service
	}
	slog.Info("A Service has moved to another proxy; serving it until that has had time to sync", "service", service.Name, "for", t.period)
	retained := new(*previous)
	retained.HealthCheckPort = 0 // the other proxy must be able to open it
	delete(t.served, service.Name)
	t.handovers = append(t.handovers, handover{retained, service, time.Now().Add(t.period)})
	return retained
}

func (t *handoverTracker) forgetService(name model.Name) {
	delete(t.served, name)
	t.handovers = slices.DeleteFunc(t.handovers, func(h handover) bool { return h.current.Name == name })
}

func (t *handoverTracker) forgetAbsent(snapshot []*model.Service) {
	present := make(map[model.Name]bool, len(snapshot))
	for _, service := range snapshot {
		present[service.Name] = true
	}
	maps.DeleteFunc(t.served, func(name model.Name, _ *model.Service) bool { return !present[name] })
	t.handovers = slices.DeleteFunc(t.handovers, func(h handover) bool { return !present[h.current.Name] })
}

func (t *handoverTracker) endOldestHandover() model.Batch[model.Service] {
	oldest := t.handovers[0]
	t.handovers = t.handovers[1:]
	return model.Batch[model.Service]{Set: []*model.Service{oldest.current}}
}

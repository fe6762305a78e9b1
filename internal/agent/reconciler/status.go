package reconciler

import (
	"fmt"
	"maps"
	"sync"
	"time"

	"sluice/internal/admin/api"
)

// Status keeps what `sluice status` says of the data planes. Any goroutine may call its methods.
type Status struct {
	mu       sync.Mutex
	progress api.Progress
}

func (s *Status) update(change func(*api.Progress)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.progress)
}

// GetProgress returns a copy of the status.
func (s *Status) GetProgress() (copied api.Progress) {
	s.update(func(p *api.Progress) { copied = *p })
	return copied
}

// SetWaitingFor records the proxies that keep this process from owning the node.
func (s *Status) SetWaitingFor(liveProxies []string) {
	s.update(func(p *api.Progress) { p.WaitingFor = liveProxies })
}

func (s *Status) recordWrite(dataPlane string, err error) {
	s.update(func(p *api.Progress) { p.Failures = copyWithResult(p.Failures, dataPlane, err) })
}

// RecordCleanup records the result of an attempt to remove an earlier proxy's state.
func (s *Status) RecordCleanup(owner string, err error) {
	s.update(func(p *api.Progress) { p.CleanupFailures = copyWithResult(p.CleanupFailures, owner, err) })
}

// copyWithResult makes a new map, since readers share the old one.
func copyWithResult(failures map[string]api.ErrorStatus, name string, err error) map[string]api.ErrorStatus {
	copied := map[string]api.ErrorStatus{}
	maps.Copy(copied, failures)
	delete(copied, name)
	if err != nil {
		copied[name] = api.ErrorStatus{Time: time.Now(), Message: err.Error()}
	}
	return copied
}

// RecordRepair records drift.
func (s *Status) RecordRepair(dataPlane string, err error) {
	s.update(func(p *api.Progress) {
		p.LastRepair = api.ErrorStatus{Time: time.Now(), Message: fmt.Sprint(dataPlane, ": ", err)}
	})
}

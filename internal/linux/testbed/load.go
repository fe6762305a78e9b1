//go:build linux

package testbed

import (
	"sync"
	"time"
)

// Load starts a request at every interval, however many are still waiting, until stop is called.
// Each result goes to report, unless that is nil, with the time at which the request began.
func (h *Host) Load(interval, timeout time.Duration, to Target, report func(began time.Time, reply Reply, err error)) (stop func()) {
	var running sync.WaitGroup
	stopped := make(chan struct{})
	running.Go(func() {
		for next := time.Tick(interval); ; {
			select {
			case <-stopped:
				return
			case began := <-next:
				running.Go(func() {
					if reply, err := h.Request(to, timeout); report != nil {
						report(began, reply, err)
					}
				})
			}
		}
	})
	return func() {
		close(stopped)
		running.Wait()
	}
}

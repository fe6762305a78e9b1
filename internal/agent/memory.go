package agent

import (
	"os"
	"runtime/debug"
	"time"
)

const (
	// gcPercent replaces Go's default of 100, which would double a heap that is nearly all plan.
	gcPercent = 25
	// memoryReleaseDelay lets one release follow all the lists and full syncs of a start.
	memoryReleaseDelay = time.Second
)

func setGCPercent() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
}

// newMemoryReleaser returns a function that schedules the release of free memory to
// the OS. Calls that are less than memoryReleaseDelay apart share one release.
func newMemoryReleaser() (scheduleRelease func()) {
	timer := time.AfterFunc(time.Hour, debug.FreeOSMemory)
	timer.Stop()
	return func() { timer.Reset(memoryReleaseDelay) }
}

package async

import "time"

// Throttle limits the duty cycle of a repeated task. It is a token bucket of time, and reads no clock.
type Throttle struct {
	TimeShare int           // the task may use one part in TimeShare of the time
	Burst     time.Duration // how much idle time accumulates as credit

	readyAt time.Time
}

// RecordRun charges a run of the task that began at start and took duration.
func (t *Throttle) RecordRun(start time.Time, duration time.Duration) {
	t.readyAt = start.Add(max(t.readyAt.Sub(start), -t.Burst) + time.Duration(t.TimeShare)*duration)
}

// GetDelay returns how long after now the next run may begin. It is never negative.
func (t *Throttle) GetDelay(now time.Time) time.Duration { return max(t.readyAt.Sub(now), 0) }

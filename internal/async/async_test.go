package async

import (
	"testing"
	"time"
)

func TestSignalCoalesces(t *testing.T) {
	signal := NewSignal()
	signal.Raise()
	signal.Raise()
	if !signal.Wait(t.Context()) || len(signal) != 0 {
		t.Error("expected exactly one wake-up after two calls of Raise")
	}
}

func TestBackoffDoublesUpToMaxDelay(t *testing.T) {
	for backoff, expectedDelays := range map[Backoff][]time.Duration{NewBackoff(2, 5): {0, 2, 4, 5, 5}, NewPollBackoff(2, 5): {2, 4, 5, 5}} {
		for range 2 {
			for i, expected := range expectedDelays {
				if delay := backoff.NextDelay(); delay != expected {
					t.Errorf("delay %d is %v, expected %v", i, delay, expected)
				}
			}
			backoff.Reset()
		}
	}
}

func TestThrottleLimitsDutyCycleAfterBurst(t *testing.T) {
	now, throttle := time.Unix(1000, 0), Throttle{TimeShare: 5, Burst: 8 * time.Second}
	for i, expected := range []time.Duration{0, 0, 4 * time.Second, 4 * time.Second} {
		throttle.RecordRun(now, time.Second)
		now = now.Add(time.Second)
		delay := throttle.GetDelay(now)
		if delay != expected {
			t.Errorf("delay after run %d is %v, expected %v", i, delay, expected)
		}
		now = now.Add(delay)
	}
}

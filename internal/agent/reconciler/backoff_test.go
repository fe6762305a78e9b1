package reconciler

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestRepairsWithinTheirShareNeverWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := repairLimiter{cost: 500 * time.Millisecond}
		for _, interval := range []time.Duration{0, 150 * time.Millisecond, 150 * time.Millisecond} {
			time.Sleep(interval)
			if limiter.nextDelay() != 0 {
				t.Fatal("a repair within the burst waited")
			}
		}
		for i := range 100 {
			time.Sleep(9 * time.Second)
			if limiter.nextDelay() != 0 {
				t.Fatalf("repair %d waited, with a flush every 9 s", i)
			}
		}
	})
}

func TestContinuousDriftUsesABoundedShareOfTime(t *testing.T) {
	for _, cost := range []time.Duration{minRepairCost, time.Second} {
		synctest.Test(t, func(t *testing.T) {
			const repairCount = 1000
			limiter, start := repairLimiter{cost: cost}, time.Now()
			for range repairCount {
				time.Sleep(limiter.nextDelay() + cost)
			}
			share := float64(repairCount*cost) / float64(time.Since(start))
			if expected := 1.0 / repairTimeShare; share < 0.9*expected || share > 1.1*expected {
				t.Errorf("repairs of %s took %.2f of the time, expected %.2f", cost, share, expected)
			}
		})
	}
}

package dryrun

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"sluice/internal/async"
	"sluice/internal/linux/conntrack"
	"sluice/internal/linux/rtnetlink"
)

const (
	// batchInterval is also the least time for which a connection waits to be compared.
	// By then a change that kube-proxy received before Sluice did has arrived.
	batchInterval = 500 * time.Millisecond
	// maxBatchSize bounds the CPU time, here and in the kernel: past it the subscription ends for one batchInterval.
	maxBatchSize = 1000
)

// Run compares new connections with the plan until ctx ends. The first sync must precede it.
func (d *DataPlane) Run(ctx context.Context) {
	var receiver sync.WaitGroup
	defer receiver.Wait()
	receiver.Go(func() {
		for ; ctx.Err() == nil; _ = async.Sleep(ctx, batchInterval) {
			if err := d.receiveEntries(ctx); err != nil {
				d.setFault(err)
			}
		}
	})
	for async.Sleep(ctx, batchInterval) == nil {
		d.compareBatch()
	}
}

// receiveEntries returns when the current batch is full.
func (d *DataPlane) receiveEntries(ctx context.Context) error {
	subscription, err := conntrack.Subscribe(true)
	if err != nil {
		return err
	}
	defer subscription.Close()
	d.setFault(nil)
	receiveCtx, stop := context.WithCancel(ctx)
	defer stop()
	isComplete, err := subscription.Receive(receiveCtx, func(event conntrack.Event, e *conntrack.Entry) {
		if event == conntrack.Created && !d.enqueueEntry(e) {
			stop()
		}
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.results.isSampled = d.results.isSampled || err == nil && (!isComplete || ctx.Err() == nil)
	return err
}

func (d *DataPlane) setFault(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil && d.results.fault == nil {
		slog.Error("Cannot compare connections; will try again", "err", err)
	}
	d.results.fault = err
}

func (d *DataPlane) enqueueEntry(e *conntrack.Entry) (hasRoom bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	hasRoom = len(d.batches[0]) < maxBatchSize
	if hasRoom {
		d.batches[0] = append(d.batches[0], *e)
	}
	return hasRoom
}

// getSettledBefore returns the time before which a change has had one sync period to reach kube-proxy's rules.
func (d *DataPlane) getSettledBefore() time.Time {
	return time.Now().Add(-d.cfg.SyncPeriod - 2*batchInterval)
}

// compareBatch compares the older batch, and starts a new one.
func (d *DataPlane) compareBatch() {
	d.mu.Lock()
	defer d.mu.Unlock()
	batch, settledBefore := d.batches[1], d.getSettledBefore()
	interfaces := map[netip.Addr]string{}
	getInterfaceTo := func(client netip.Addr) string {
		if _, isCached := interfaces[client]; !isCached {
			interfaces[client] = rtnetlink.GetInterfaceTo(client)
		}
		return interfaces[client]
	}
	for i := range batch {
		e := &batch[i]
		result, f := d.plan.compareEntry(e, getInterfaceTo)
		if result >= firstDifference && d.plan.hasChangedSince(getDestination(e), settledBefore) {
			result = inconclusive
		}
		d.results.recordOutcome(result, e, f)
	}
	d.batches[0], d.batches[1] = batch[:0], d.batches[0]
}

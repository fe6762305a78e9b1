//go:build linux

package ebpf

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/dataplane/ebpf/legacy"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
)

const (
	gcPeriod   = 2 * time.Second
	retryDelay = 5 * time.Second
)

// flowCache runs the goroutines that the tc programs rely on. If one fails, flows take the slow path.
type flowCache struct {
	objects    *bpf.BPFObjects
	interfaces *interfaceManager
	entryCount atomic.Uint32 // at the last garbage collection
	cancel     context.CancelFunc
	workers    sync.WaitGroup
}

func startFlowCache(objects *bpf.BPFObjects, pods model.LocalTrafficDetector) (*flowCache, error) {
	if err := objects.LearningEnabled.Set(true); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	c := &flowCache{objects: objects, interfaces: newInterfaceManager(objects, pods), cancel: cancel}
	for name, run := range map[string]func(context.Context) error{
		"interface events":   c.interfaces.run,
		"conntrack updates":  c.serveFlagRequests,
		"garbage collection": c.collectGarbage,
		"legacy NAT removal": legacy.Drain,
	} {
		c.workers.Go(func() { retryUntilDone(ctx, name, run) })
	}
	return c, nil
}

func retryUntilDone(ctx context.Context, name string, run func(context.Context) error) {
	for err := run(ctx); err != nil && ctx.Err() == nil; err = run(ctx) {
		slog.Warn("A flow cache task failed; retrying", "task", name, "err", err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(retryDelay):
		}
	}
}

// stop lets all entries expire. The programs stay attached, since they maintain the conntrack timeouts of flows that were cached.
func (c *flowCache) stop() {
	_ = c.objects.LearningEnabled.Set(false) // a write to mapped memory cannot fail
	c.cancel()
	c.workers.Wait()
}

// serveFlagRequests updates the conntrack entries that the programs name; see bpf/c/conntrack.h.
func (c *flowCache) serveFlagRequests(ctx context.Context) error {
	requests, err := ringbuf.NewReader(c.objects.SluiceRequests)
	if err != nil {
		return err
	}
	defer requests.Close()
	defer context.AfterFunc(ctx, func() { _ = requests.Close() })()
	var editor conntrack.Editor
	defer editor.Close()
	var record ringbuf.Record
	for {
		var t bpf.BPFTuple
		if err := requests.ReadInto(&record); err != nil {
			return err
		}
		if _, err := binary.Decode(record.RawSample, binary.NativeEndian, &t); err != nil {
			return err
		}
		err := editor.DisableWindowTracking(conntrack.Tuple{
			Source: bpf.DecodeAddrPort(t.Src.Bytes, t.Sport), Destination: bpf.DecodeAddrPort(t.Dst.Bytes, t.Dport),
		})
		if err != nil {
			return err
		}
	}
}

func (c *flowCache) collectGarbage(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(gcPeriod):
		}
		entryCount, err := c.objects.SluiceGc.Run(&ebpf.RunOptions{})
		if err != nil {
			return err
		}
		c.entryCount.Store(entryCount)
	}
}

// invalidateUDPFlows must not be called concurrently with itself.
func (c *flowCache) invalidateUDPFlows() error {
	var epoch uint32
	if err := c.objects.UdpEpoch.Get(&epoch); err != nil {
		return err
	}
	return c.objects.UdpEpoch.Set(epoch + 1)
}

func (c *flowCache) getStatus() (*dataplane.FlowCacheStatus, error) {
	var cpus []bpf.BPFCpuState
	if err := c.objects.SluiceCpus.Lookup(uint32(0), &cpus); err != nil {
		return nil, fmt.Errorf("reading the flow cache's counters: %w", err)
	}
	status := &dataplane.FlowCacheStatus{Entries: int(c.entryCount.Load()), Limit: int(c.objects.SluiceFlows.MaxEntries())}
	for i := range cpus {
		status.Hits += cpus[i].HitCount
		status.Misses += cpus[i].MissCount
	}
	status.AcceleratedInterfaces, status.UnacceleratedInterfaces = c.interfaces.getStatus()
	return status, nil
}

// removeFlowCache detaches the tc programs of any process, and repairs the conntrack entries that they maintained.
func removeFlowCache() error {
	attached, err := attach.FlowCache.FindAttached()
	if len(attached) == 0 {
		return err
	}
	var editor conntrack.Editor
	defer editor.Close()
	return errors.Join(err, attach.DetachAll(attached), editor.ClearStaleWindowFlags())
}

package apiserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/http/httptrace"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"sluice/internal/model"
	"sluice/internal/source"
)

const (
	// An API server that lacks an optional resource gets it only by an upgrade.
	optionalRetryInterval = 5 * time.Minute
	// rewatchGracePeriod is how long a resource may go without a watch before that is a fault.
	rewatchGracePeriod = 5 * time.Second
)

// reconnectBackoff brings a node back quickly after a short outage. Its ceiling is client-go's: 30 to 60 s with the jitter.
var reconnectBackoff = wait.Backoff{Duration: 250 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 30 * time.Second, Steps: math.MaxInt32}

var errNotWatching = errors.New("the watch has ended, and no new one is established")

type object interface {
	metav1.Object
	runtime.Object
	Unmarshal([]byte) error
}

// resourceWatcher turns one resource's objects into records. It is both what a reflector
// lists and watches, and the store that it fills, and it keeps no object.
type resourceWatcher[Object object, Record any] struct {
	client         *rest.RESTClient
	resource       string
	labels, fields string // selectors
	optional       bool   // older servers lack it, or do not let a proxy read it
	fieldsOptional bool   // older servers refuse the field selector, and convert has the same effect
	newObject      func() Object
	reset          func(Object)         // unless nil, it empties an object but keeps its buffers for the next item of a list
	convert        func(Object) *Record // nil for an object to ignore
	send           func(model.Batch[Record])
	freshness      *freshness

	faults       *source.ErrorTracker
	stallTimeout time.Duration
	rewatchTimer *time.Timer
}

func (w *resourceWatcher[Object, Record]) run(ctx context.Context, faults *source.ErrorTracker) {
	w.faults, w.stallTimeout = faults, minStallTimeout
	w.rewatchTimer = time.AfterFunc(time.Hour, func() { w.setFault(errNotWatching) })
	w.rewatchTimer.Stop()
	defer w.rewatchTimer.Stop()
	options := cache.ReflectorOptions{Name: w.resource, Backoff: new(reconnectBackoff)}
	cache.NewReflectorWithOptions(&listWatch{cache.ListWatch{ListWithContextFunc: w.list, WatchFuncWithContext: w.watch}},
		w.newObject(), w, options).RunWithContext(ctx)
}

// listWatch declines streaming lists: older servers lack them, and a plain list is faster.
type listWatch struct{ cache.ListWatch }

func (*listWatch) IsWatchListSemanticsUnSupported() bool { return true }

func (w *resourceWatcher[Object, Record]) buildRequest(options metav1.ListOptions) *rest.Request {
	options.LabelSelector, options.FieldSelector = w.labels, w.fields
	return w.client.Get().Resource(w.resource).SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

func (w *resourceWatcher[Object, Record]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	guard := newStallGuard(ctx, w.stallTimeout)
	// After a timeout or EOF, client-go returns an empty watch and no error.
	var replied atomic.Bool
	trace := &httptrace.ClientTrace{GotFirstResponseByte: func() { replied.Store(true) }}
	events, err := w.buildRequest(options).Watch(httptrace.WithClientTrace(guard.ctx, trace))
	err = guard.explainError(err)
	if err != nil || !replied.Load() {
		guard.stop()
		w.recordResult(cmp.Or(err, errNotWatching))
		return events, err
	}
	w.recordResult(nil)
	// The server ends the watch after TimeoutSeconds. One that outlives that is stuck.
	guard.timer.Reset(time.Duration(ptr.Deref(options.TimeoutSeconds, 0))*time.Second + maxStallTimeout)
	w.freshness.setWatching(true)
	return trackedWatch{events, sync.OnceFunc(func() {
		guard.stop()
		w.freshness.setWatching(false)
		w.rewatchTimer.Reset(rewatchGracePeriod)
	})}, nil
}

// trackedWatch calls onStop when the reflector has finished with the watch.
type trackedWatch struct {
	watch.Interface
	onStop func()
}

func (t trackedWatch) Stop() {
	t.Interface.Stop()
	t.onStop()
}

func (w *resourceWatcher[Object, Record]) recordResult(err error) {
	w.rewatchTimer.Stop()
	if _, stalled := errors.AsType[stallError](err); stalled {
		w.stallTimeout = min(2*w.stallTimeout, maxStallTimeout)
	}
	w.setFault(err)
}

func (w *resourceWatcher[Object, Record]) setFault(err error) {
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err // the URL is long, and says nothing new
	}
	if err != nil {
		err = fmt.Errorf("cannot follow %s: %w", w.resource, err)
	}
	w.faults.RecordResult(w.resource, err)
}

func (w *resourceWatcher[Object, Record]) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	for {
		page, err := w.listPage(ctx, options)
		switch {
		case apierrors.IsBadRequest(err) && w.fieldsOptional && w.fields != "":
			w.fields = ""
		case w.optional && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err)):
			w.recordResult(nil)
			w.send(model.Batch[Record]{IsSnapshot: true})
			slog.Info("Continuing without a resource that the API server does not serve", "resource", w.resource, "err", err)
			select {
			case <-ctx.Done():
				return nil, ctx.Err()
			case <-time.After(optionalRetryInterval):
			}
		default:
			w.recordResult(err)
			return page, err
		}
	}
}

// listPage converts each object as it arrives, so a list never stands whole in memory.
func (w *resourceWatcher[Object, Record]) listPage(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	guard := newStallGuard(ctx, w.stallTimeout)
	defer guard.stop()
	body, err := w.buildRequest(options).SetHeader("Accept", runtime.ContentTypeProtobuf).Stream(guard.ctx)
	if err != nil {
		return nil, guard.explainError(err)
	}
	defer body.Close()
	var page records[Record]
	list := &metav1.List{Items: []runtime.RawExtension{{Object: &page}}}
	item := w.newObject()
	err = readList(guardedReader{body, guard}, list.ListMeta.Unmarshal, func(encoded []byte) error {
		if w.reset != nil {
			w.reset(item)
		} else {
			item = w.newObject()
		}
		if err := item.Unmarshal(encoded); err != nil {
			return err
		}
		if record := w.convert(item); record != nil {
			page = append(page, record)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("reading the list of %s: %w", w.resource, guard.explainError(err))
	}
	return list, nil
}

// Replace takes the pages that listPage made.
func (w *resourceWatcher[Object, Record]) Replace(pages []any, _ string) error {
	batch := model.Batch[Record]{IsSnapshot: true}
	for _, page := range pages {
		batch.Set = append(batch.Set, *page.(*records[Record])...)
	}
	w.freshness.markListed()
	w.send(batch)
	return nil
}

func (w *resourceWatcher[Object, Record]) Update(item any) error {
	record := w.convert(item.(Object))
	if record == nil {
		return w.Delete(item)
	}
	w.send(model.Batch[Record]{Set: []*Record{record}})
	return nil
}

func (w *resourceWatcher[Object, Record]) Delete(item any) error {
	w.send(model.Batch[Record]{Deleted: []model.Name{source.NameOf(item.(Object))}})
	return nil
}

func (w *resourceWatcher[Object, Record]) Add(item any) error { return w.Update(item) }

func (*resourceWatcher[Object, Record]) Resync() error { return nil }

// records carries a page through the reflector, as if it were one object.
type records[Record any] []*Record

func (*records[Record]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }

// DeepCopyObject shares the records, which never change.
func (r *records[Record]) DeepCopyObject() runtime.Object { return new(slices.Clone(*r)) }

package apiserver

import (
	"context"
	"log/slog"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"

	"sluice/internal/model"
)

const (
	// Alerts and queries select events by kube-proxy's name.
	reporter = "kube-proxy"
	// More than this are dropped: events are a courtesy, and the log has them all.
	eventBacklog = 64
	// The API server refuses longer ones.
	maxNoteLength, maxInstanceLength = 1024, 128
)

// Event is something to tell the cluster.
type Event struct {
	Service        *model.Service // what it is about; nil for the Node
	Warning        bool
	Reason, Action string
	Note           string
}

// Events returns a function that posts events in the background, until ctx ends. It never blocks.
func (c *Client) Events(ctx context.Context) func(Event) {
	backlog := make(chan *eventsv1.Event, eventBacklog)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case event := <-backlog:
				c.postEvent(ctx, event)
			}
		}
	}()
	return func(e Event) {
		select {
		case backlog <- c.buildEvent(e):
		default:
		}
	}
}

func (c *Client) buildEvent(e Event) *eventsv1.Event {
	// kubectl finds a Node's events under its name as the UID.
	about := corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: c.nodeName, UID: types.UID(c.nodeName)}
	namespace, kind := metav1.NamespaceDefault, corev1.EventTypeNormal
	if s := e.Service; s != nil {
		namespace = s.Name.Namespace
		about = corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: namespace, Name: s.Name.Name, UID: types.UID(s.UID)}
	}
	if e.Warning {
		kind = corev1.EventTypeWarning
	}
	instance := reporter + "-" + c.nodeName
	return &eventsv1.Event{
		ObjectMeta:          metav1.ObjectMeta{Namespace: namespace, GenerateName: "sluice-"},
		EventTime:           metav1.NowMicro(),
		ReportingController: reporter,
		ReportingInstance:   instance[:min(len(instance), maxInstanceLength)],
		Regarding:           about,
		Type:                kind,
		Reason:              e.Reason,
		Action:              e.Action,
		Note:                e.Note[:min(len(e.Note), maxNoteLength)],
	}
}

// postEvent waits out a server that is not up yet, as on a control-plane node that has just booted.
func (c *Client) postEvent(ctx context.Context, event *eventsv1.Event) {
	err := wait.PollUntilContextTimeout(ctx, 5*time.Second, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
		err := c.events.Post().Namespace(event.Namespace).Resource("events").Body(event).Do(ctx).Error()
		if utilnet.IsConnectionRefused(err) {
			return false, nil
		}
		return true, err
	})
	if err != nil && ctx.Err() == nil {
		slog.Warn("Could not post an event", "reason", event.Reason, "err", err)
	}
}

package apiserver

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/fields"

	"sluice/internal/model"
	"sluice/internal/source"
)

// Run follows the API server until ctx ends, through any outage.
func (c *Client) Run(ctx context.Context, updates chan<- *model.Update) error {
	send := func(update model.Update) { source.Send(ctx, updates, update) }
	apiServer := parseServerAddr(c.server)
	var watchers sync.WaitGroup
	watchers.Go(func() { c.watchNodeAddrs(ctx, send) })
	for _, run := range []func(context.Context, *source.ErrorTracker){
		(&resourceWatcher[*corev1.Service, model.Service]{
			client: c.core, resource: "services", freshness: &c.services,
			labels: c.getServiceSelector(), fieldsOptional: true,
			fields:    fields.OneTermNotEqualSelector("spec.clusterIP", corev1.ClusterIPNone).String(),
			newObject: func() *corev1.Service { return &corev1.Service{} },
			convert:   func(service *corev1.Service) *model.Service { return source.Service(service, c.proxyName) },
			send:      func(b model.Batch[model.Service]) { send(model.Update{Services: b, APIServer: apiServer}) },
		}).run,
		(&resourceWatcher[*discoveryv1.EndpointSlice, model.EndpointSlice]{
			client: c.discovery, resource: "endpointslices", labels: "!" + corev1.IsHeadlessService, freshness: &c.slices,
			newObject: func() *discoveryv1.EndpointSlice { return &discoveryv1.EndpointSlice{} },
			reset: func(slice *discoveryv1.EndpointSlice) {
				*slice = discoveryv1.EndpointSlice{Endpoints: slice.Endpoints[:0]}
			},
			convert: func(slice *discoveryv1.EndpointSlice) *model.EndpointSlice { return source.Slice(slice, c.nodeName) },
			send:    func(b model.Batch[model.EndpointSlice]) { send(model.Update{Slices: b}) },
		}).run,
		(&resourceWatcher[*corev1.Node, model.Node]{
			client: c.core, resource: "nodes", fields: fields.OneTermEqualSelector("metadata.name", c.nodeName).String(),
			newObject: func() *corev1.Node { return &corev1.Node{} }, convert: source.Node,
			send: c.newNodeSender(send), freshness: &c.nodes,
		}).run,
		(&resourceWatcher[*networkingv1.ServiceCIDR, model.ServiceCIDR]{
			client: c.networking, resource: "servicecidrs", optional: true, freshness: &freshness{clock: c.clock},
			newObject: func() *networkingv1.ServiceCIDR { return &networkingv1.ServiceCIDR{} }, convert: source.ServiceCIDR,
			send: func(b model.Batch[model.ServiceCIDR]) { send(model.Update{ServiceCIDRs: b}) },
		}).run,
	} {
		watchers.Go(func() { run(ctx, &c.ErrorTracker) })
	}
	watchers.Wait()
	return nil
}

// getServiceSelector selects all Services for a named proxy: with a selector,
// the removal of a Service's label could not be told from its deletion.
func (c *Client) getServiceSelector() string {
	if c.proxyName != "" {
		return ""
	}
	return "!" + source.LabelProxyName
}

// newNodeSender keeps a deleted Node's addresses and ranges in force, since its pods may still be running.
func (c *Client) newNodeSender(send func(model.Update)) func(model.Batch[model.Node]) {
	var last model.Node
	return func(b model.Batch[model.Node]) {
		if len(b.Set) > 0 {
			last = *b.Set[0]
			c.RecordResult("node name", nil)
		} else {
			last.Ineligible = last.Exists
			slog.Warn("The API server has no Node of this name; is --hostname-override right?", "node", c.nodeName)
			c.RecordResult("node name", fmt.Errorf("the API server has no Node %q; check --hostname-override", c.nodeName))
		}
		send(model.Update{Node: new(last)})
	}
}

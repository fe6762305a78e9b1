// Package apiserver follows a Kubernetes API server, with no more than the system:node-proxier role.
package apiserver

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	eventsv1 "k8s.io/api/events/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/flowcontrol"

	"sluice/internal/async"
	"sluice/internal/config"
	"sluice/internal/source"
	"sluice/internal/version"
)

// Client is a connection to the API server on behalf of one node.
type Client struct {
	source.ErrorTracker
	nodeName, proxyName, server         string
	core, discovery, networking, events *rest.RESTClient

	pool                    *serverPool // nil unless there are several servers
	clock                   *readClock
	services, slices, nodes freshness
	nodeAddrsRequested      async.Signal
}

// NewClient reads the credentials. It does not contact the server. proxyName is empty for the node's default proxy.
func NewClient(settings config.Client, nodeName, proxyName string) (*Client, error) {
	base, err := loadRESTConfig(settings)
	if err != nil {
		return nil, fmt.Errorf("finding the API server: %w", err)
	}
	c := &Client{nodeName: nodeName, proxyName: proxyName, server: base.Host, clock: &readClock{start: time.Now()}, nodeAddrsRequested: async.NewSignal()}
	for _, resource := range []*freshness{&c.services, &c.slices, &c.nodes} {
		resource.clock, resource.confirmedAt = c.clock, c.clock.start
	}
	c.setTransport(base, settings.Servers)
	base.QPS = settings.QPS
	if base.QPS >= 0 { // otherwise each group's client would get a limiter of its own
		base.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(cmp.Or(settings.QPS, rest.DefaultQPS), cmp.Or(settings.Burst, rest.DefaultBurst))
	}
	base.ContentType = runtime.ContentTypeProtobuf
	base.UserAgent = "sluice/" + version.Get().GitVersion
	base.NegotiatedSerializer = serializer.NewCodecFactory(newScheme()).WithoutConversion()
	// Compressing a list takes the API server longer than sending it does.
	base.DisableCompression = true
	httpClient, err := rest.HTTPClientFor(base)
	if err != nil {
		return nil, fmt.Errorf("reading the API server's credentials: %w", err)
	}

	for client, group := range map[**rest.RESTClient]schema.GroupVersion{
		&c.core: corev1.SchemeGroupVersion, &c.discovery: discoveryv1.SchemeGroupVersion,
		&c.networking: networkingv1.SchemeGroupVersion, &c.events: eventsv1.SchemeGroupVersion,
	} {
		*client, err = newGroupClient(*base, group, httpClient)
		if err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *Client) setTransport(base *rest.Config, servers []string) {
	dialer := &defaultDialer
	if len(servers) > 1 {
		dialer, c.pool = &failoverDialer, newServerPool(servers)
		base.Wrap(func(transport http.RoundTripper) http.RoundTripper {
			c.pool.transport = transport
			return c.pool
		})
	}
	base.Dial = c.clock.wrapDialer(dialer)
}

// Name says which API server it is.
func (c *Client) Name() string {
	if c.pool != nil {
		return fmt.Sprintf("the API server at https://%s, one of %d", c.pool.getServer(c.pool.position.Load()), len(c.pool.servers))
	}
	return "the API server at " + c.server
}

func loadRESTConfig(settings config.Client) (base *rest.Config, err error) {
	server := settings.Master
	if len(settings.Servers) > 0 {
		server = "https://" + settings.Servers[0]
	}
	if settings.Kubeconfig != "" || settings.Master != "" {
		return clientcmd.BuildConfigFromFlags(server, settings.Kubeconfig)
	}
	base, err = rest.InClusterConfig()
	if err == nil {
		base.Host = cmp.Or(server, base.Host)
	}
	return base, err
}

func newGroupClient(base rest.Config, group schema.GroupVersion, httpClient *http.Client) (*rest.RESTClient, error) {
	base.GroupVersion, base.APIPath = &group, "/apis"
	if group.Group == "" {
		base.APIPath = "/api"
	}
	return rest.RESTClientForConfigAndClient(&base, httpClient)
}

// newScheme knows only the kinds in use, so that the linker can drop the code of all others.
func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	for group, kinds := range map[schema.GroupVersion][]runtime.Object{
		corev1.SchemeGroupVersion:       {&corev1.Service{}, &corev1.Node{}},
		discoveryv1.SchemeGroupVersion:  {&discoveryv1.EndpointSlice{}},
		networkingv1.SchemeGroupVersion: {&networkingv1.ServiceCIDR{}},
		eventsv1.SchemeGroupVersion:     {&eventsv1.Event{}},
	} {
		scheme.AddKnownTypes(group, kinds...)
		metav1.AddToGroupVersion(scheme, group)
	}
	return scheme
}

// Check reads a little of each resource that the proxy cannot do without.
func (c *Client) Check(ctx context.Context) error {
	for _, request := range []*rest.Request{
		c.core.Get().Resource("services").Param("limit", "1"),
		c.discovery.Get().Resource("endpointslices").Param("limit", "1"),
		c.core.Get().Resource("nodes").Name(c.nodeName),
	} {
		if err := request.Do(ctx).Error(); err != nil {
			return err
		}
	}
	return nil
}

package apiserver

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/client-go/rest"

	"sluice/internal/model"
	"sluice/internal/source"
)

// maxSelectedServices is how many names one label selector lists. For more, the list is not filtered by name.
const maxSelectedServices = 100

// FetchDetails makes at most two requests, which the API server answers from its cache.
// They bypass the watches' rate limiter, so that a command never delays a list.
func (c *Client) FetchDetails(ctx context.Context, query source.DetailsQuery) (source.Details, error) {
	details := source.Details{}
	if name := query.SpecOf; name != (model.Name{}) {
		// The role system:node-proxier may list Services, but not get one.
		request := c.core.Get().Namespace(name.Namespace).Resource("services").Param("fieldSelector", fields.OneTermEqualSelector("metadata.name", name.Name).String())
		if err := listFromCache(ctx, request, details.AddService); err != nil {
			return nil, fmt.Errorf("reading Service %s: %w", name, err)
		}
	}
	if len(query.Services) == 0 {
		return details, nil
	}
	if err := c.listSlices(ctx, query.Services, details.AddSlice); err != nil {
		return nil, fmt.Errorf("listing EndpointSlices: %w", err)
	}
	return details, nil
}

func (c *Client) listSlices(ctx context.Context, services []model.Name, visit func(*discoveryv1.EndpointSlice)) error {
	namespace := services[0].Namespace
	isOneNamespace := !slices.ContainsFunc(services, func(name model.Name) bool { return name.Namespace != namespace })
	request := c.discovery.Get().NamespaceIfScoped(namespace, isOneNamespace).Resource("endpointslices").Param("labelSelector", buildSliceSelector(services))
	return listFromCache(ctx, request, visit)
}

// listFromCache decodes one object at a time.
func listFromCache[Object any, Pointer interface {
	*Object
	Unmarshal([]byte) error
}](ctx context.Context, request *rest.Request, visit func(Pointer)) error {
	body, err := request.Throttle(nil).Param("resourceVersion", "0").SetHeader("Accept", runtime.ContentTypeProtobuf).Stream(ctx)
	if err != nil {
		return err
	}
	defer body.Close()
	return readList(body, func([]byte) error { return nil }, func(encoded []byte) error {
		object := Pointer(new(Object))
		err := object.Unmarshal(encoded)
		if err == nil {
			visit(object)
		}
		return err
	})
}

func buildSliceSelector(services []model.Name) string {
	names := make([]string, len(services))
	for i, service := range services {
		names[i] = service.Name
	}
	if len(names) <= maxSelectedServices {
		if requirement, err := labels.NewRequirement(discoveryv1.LabelServiceName, selection.In, names); err == nil {
			return requirement.String()
		}
	}
	return "!" + corev1.IsHeadlessService
}

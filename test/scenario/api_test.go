//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

// apiMirror keeps the objects of a testEnv in an API server, instead of the manifests.
type apiMirror struct {
	*apiserver.Server
	stored map[resource]any
}

type resource struct{ collection, name string }

func (r resource) path() string { return r.collection + "/" + r.name }

// useAPIServer must come before the first Service.
func (w *testEnv) useAPIServer() {
	sandbox.Require(w.t, "kube-apiserver", apiserver.Installed())
	w.api = &apiMirror{sandbox.Must(apiserver.Start(w.bed)), map[resource]any{}}
	w.objects.getServiceNumber("kubernetes") // which has the first ClusterIP
}

// storeDocuments writes what has changed. The sentinel goes last, so a proxy that has it has received the other objects.
func (m *apiMirror) storeDocuments(documents map[string][]any) (err error) {
	gone := maps.Clone(m.stored)
	for key, objects := range documents {
		for _, object := range objects {
			delete(gone, resourceOf(object))
			if key != "beacon" {
				err = errors.Join(err, m.writeObject(object))
			}
		}
	}
	for r := range gone {
		delete(m.stored, r)
		err = errors.Join(err, m.Delete(r.path()))
	}
	for object := range slices.Values(documents["beacon"]) {
		err = errors.Join(err, m.writeObject(object))
	}
	return err
}

func resourceOf(object any) resource {
	switch object := object.(type) {
	case corev1.Node:
		return resource{apiserver.Nodes, object.Name}
	case corev1.Service:
		return resource{apiserver.Services, object.Name}
	case discoveryv1.EndpointSlice:
		return resource{apiserver.EndpointSlices, object.Name}
	}
	panic(fmt.Sprintf("an API server cannot be given a %T", object))
}

func (m *apiMirror) writeObject(object any) (err error) {
	r := resourceOf(object)
	old, exists := m.stored[r]
	if reflect.DeepEqual(old, object) {
		return nil
	}
	m.stored[r] = object
	service, isService := object.(corev1.Service)
	if isService {
		service.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
		object = service
	}
	if exists {
		err = m.Replace(r.path(), object)
	} else {
		err = m.Create(r.collection, object)
	}
	if err == nil && service.Status.LoadBalancer.Ingress != nil {
		err = m.Patch(r.path()+"/status", corev1.Service{Status: service.Status})
	}
	return err
}

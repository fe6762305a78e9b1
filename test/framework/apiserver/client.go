//go:build linux

package apiserver

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"sigs.k8s.io/yaml"
)

// The paths of collections. An object's path is its collection's, a slash and its name.
const (
	Nodes          = "/api/v1/nodes"
	Services       = "/api/v1/namespaces/default/services"
	EndpointSlices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
	ServiceCIDRs   = "/apis/networking.k8s.io/v1/servicecidrs"
	Events         = "/apis/events.k8s.io/v1/events"
)

// Get decodes an object or a list into result, unless that is nil.
func (s *Server) Get(path string, result any) error {
	return s.Do(http.MethodGet, path, nil, result)
}

// Create adds an object to a collection.
func (s *Server) Create(collection string, object any) error {
	return s.Do(http.MethodPost, collection, object, nil)
}

// Replace overwrites an object.
func (s *Server) Replace(path string, object any) error {
	return s.Do(http.MethodPut, path, object, nil)
}

// Patch applies a JSON merge patch to an object, or to its status if the path ends in /status.
func (s *Server) Patch(path string, patch any) error {
	return s.Do(http.MethodPatch, path, patch, nil)
}

// Delete deletes an object or a whole collection.
func (s *Server) Delete(path string) error {
	return s.Do(http.MethodDelete, path, nil, nil)
}

// Do makes a request. A body is a string of YAML, or any value that encodes as JSON.
func (s *Server) Do(method, path string, body, result any) error {
	payload, err := encode(body)
	if err != nil {
		return err
	}
	request, err := http.NewRequest(method, s.URL+path, bytes.NewReader(payload))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+adminToken)
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := s.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	switch {
	case err != nil:
		return err
	case response.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, answer)
	case result != nil:
		return json.Unmarshal(answer, result)
	}
	return nil
}

func encode(body any) ([]byte, error) {
	switch body := body.(type) {
	case nil:
		return nil, nil
	case string:
		return yaml.YAMLToJSON([]byte(body))
	default:
		return json.Marshal(body)
	}
}

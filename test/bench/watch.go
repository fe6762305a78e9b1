//go:build linux

package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"net/http"
	"os"
	"time"

	"sluice/test/framework/apiserver"
)

// watchSlice reports when each change of a Service's slice reaches a client of the API server.
func (w *testEnv) watchSlice(service int) (announced <-chan time.Time, stop func(), err error) {
	transport, err := w.newAPITransport()
	if err != nil {
		return nil, nil, err
	}
	request, err := http.NewRequest(http.MethodGet,
		w.api.URL+apiserver.EndpointSlices+"?watch=1&resourceVersion=0&fieldSelector=metadata.name="+getServiceName(service), nil)
	if err != nil {
		return nil, nil, err
	}
	request.Header.Set("Authorization", "Bearer "+apiserver.ProxyToken)
	response, err := transport.RoundTrip(request) //nolint:bodyclose // stop closes it
	if err != nil {
		return nil, nil, err
	}
	times := make(chan time.Time, *changes)
	go func() {
		defer close(times)
		var event struct{ Type string }
		for events := json.NewDecoder(response.Body); events.Decode(&event) == nil; {
			if event.Type == "MODIFIED" {
				times <- time.Now()
			}
		}
	}()
	return times, func() { _ = response.Body.Close() }, nil
}

func (w *testEnv) newAPITransport() (*http.Transport, error) {
	authority, err := os.ReadFile(w.api.CAFile)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	return &http.Transport{DialContext: w.bed.Switch.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}}, err
}

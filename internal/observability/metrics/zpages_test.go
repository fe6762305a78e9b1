package metrics

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"sluice/internal/config"
)

func TestZPages(t *testing.T) {
	handler := New().Handler(&config.Config{FlagValues: map[string]string{"v": "2"}}, config.NFTables)
	for _, c := range []struct{ path, accept, expected string }{
		{"/flagz", "*/*", "\nv=2\n"},
		{"/flagz", "application/json;v=v1beta1;g=config.k8s.io;as=Flagz", `"flags":{"v":"2"},"kind":"Flagz"`},
		{"/statusz", "", "Go version: go1."},
		{"/statusz", "application/json", `"uptimeSeconds":`},
	} {
		request, response := httptest.NewRequest(http.MethodGet, c.path, nil), httptest.NewRecorder()
		request.Header.Set("Accept", c.accept)
		handler.ServeHTTP(response, request)
		if !strings.Contains(response.Body.String(), c.expected) {
			t.Errorf("%s as %q: got %q, expected %q in it", c.path, c.accept, response.Body, c.expected)
		}
	}
}

package metrics

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"sluice/internal/version"
)

const zpageAPIVersion = "config.k8s.io/v1beta1"

// addZPages serves /flagz and /statusz as kube-proxy does: as text, or as JSON to a client that accepts it.
func addZPages(mux *http.ServeMux, flags map[string]string, started time.Time) {
	mux.HandleFunc("/flagz", func(w http.ResponseWriter, r *http.Request) {
		var text strings.Builder
		for _, name := range slices.Sorted(maps.Keys(flags)) {
			fmt.Fprintf(&text, "%s=%s\n", name, flags[name])
		}
		writeZPage(w, r, "Flagz", text.String(), map[string]any{"flags": flags})
	})
	mux.HandleFunc("/statusz", func(w http.ResponseWriter, r *http.Request) {
		build, uptime := version.Get(), time.Since(started).Truncate(time.Second)
		paths := []string{"/configz", "/flagz", "/healthz", "/metrics", "/proxyMode"}
		text := fmt.Sprintf("Started: %s\nUp: %s\nGo version: %s\nBinary version: %s\nPaths: %s\n",
			started.Format(time.UnixDate), uptime, build.GoVersion, build.GitVersion, strings.Join(paths, " "))
		writeZPage(w, r, "Statusz", text, map[string]any{
			"startTime": started.UTC().Format(time.RFC3339), "uptimeSeconds": int64(uptime.Seconds()),
			"goVersion": build.GoVersion, "binaryVersion": build.GitVersion, "paths": paths,
		})
	})
}

func writeZPage(w http.ResponseWriter, r *http.Request, kind, text string, fields map[string]any) {
	if !strings.Contains(r.Header.Get("Accept"), "application/json") {
		newStaticHandler("text/plain; charset=utf-8", fmt.Appendf(nil, "kube-proxy %s\n\n%s", strings.ToLower(kind), text))(w, r)
		return
	}
	fields["kind"], fields["apiVersion"], fields["metadata"] = kind, zpageAPIVersion, map[string]string{"name": "kube-proxy"}
	body, _ := json.Marshal(fields) // strings and numbers always encode
	newStaticHandler("application/json", body)(w, r)
}

// Package admin is the server and the client of the agent's admin API: HTTP with JSON, on a Unix socket.
package admin

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/observability/servicestats"
)

// PlanQuerier is the part of the API that needs only a plan.
type PlanQuerier interface {
	Services(context.Context, api.Filter) ([]api.Service, error)
	Endpoints(context.Context, api.Filter) ([]api.Port, error)
	Explain(context.Context, api.ExplainRequest) (*api.Explanation, error)
}

// Agent is the whole admin API.
type Agent interface {
	PlanQuerier
	Status(context.Context) (*api.Status, error)
	GetFreshness(context.Context) (api.Freshness, error)
	CheckReady(context.Context) error
	Verify(context.Context) (*api.Verification, error)
	Compare(context.Context) (*api.Comparison, error)
	GetArgs(context.Context) ([]string, error)
	Connections(context.Context, api.ConnectionsRequest) (*api.ConnectionList, error)
	WatchActivity(context.Context, api.ActivityRequest) (*api.Activity, error)
	FindOwners(context.Context, api.OwnersRequest) (map[netip.Addr]api.Owner, error)
	Traffic(ctx context.Context, detail model.Name) (*servicestats.Report, error)
}

const (
	maxRequestBytes = 64 << 10 // for api.MaxOwnerAddrs IPv6 addresses
	bufferSize      = 64 << 10
)

// Handler serves an agent.
func Handler(a Agent) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /services", newHandler(a.Services, writeJSONLines))
	mux.Handle("POST /endpoints", newHandler(a.Endpoints, writeJSONLines))
	mux.Handle("POST /explain", newHandler(a.Explain, writeJSON))
	mux.Handle("POST /connections", newHandler(a.Connections, writeJSON))
	mux.Handle("POST /activity", newHandler(a.WatchActivity, writeJSON))
	mux.Handle("POST /owners", newHandler(a.FindOwners, writeJSON))
	mux.Handle("POST /traffic", newHandler(a.Traffic, writeJSON))
	mux.Handle("POST /status", newHandler(func(ctx context.Context, _ struct{}) (*api.Status, error) { return a.Status(ctx) }, writeJSON))
	mux.Handle("POST /verify", newHandler(func(ctx context.Context, _ struct{}) (*api.Verification, error) { return a.Verify(ctx) }, writeJSON))
	mux.Handle("POST /compare", newHandler(func(ctx context.Context, _ struct{}) (*api.Comparison, error) { return a.Compare(ctx) }, writeJSON))
	mux.Handle("POST /args", newHandler(func(ctx context.Context, _ struct{}) ([]string, error) { return a.GetArgs(ctx) }, writeJSON))
	mux.Handle("POST /freshness", newHandler(func(ctx context.Context, _ struct{}) (api.Freshness, error) { return a.GetFreshness(ctx) }, writeJSON))
	mux.Handle("POST /ready", newHandler(func(ctx context.Context, _ struct{}) (string, error) { return describeError(a.CheckReady(ctx)), nil }, writeJSON))
	return mux
}

func describeError(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func newHandler[Request, Response any](handle func(context.Context, Request) (Response, error), write func(io.Writer, Response)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequestBytes)).Decode(&request); err != nil && !errors.Is(err, io.EOF) { // an empty body is the zero request
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		switch response, err := handle(r.Context(), request); {
		case errors.Is(err, api.ErrNotFound):
			http.Error(w, err.Error(), http.StatusNotFound)
		case err != nil:
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		default:
			write(w, response)
		}
	}
}

func writeJSON[Response any](w io.Writer, response Response) {
	_ = json.NewEncoder(w).Encode(response) // only a client that has disconnected makes it fail
}

// writeJSONLines writes a list's items one after another, so that the client reads some while the rest are written.
func writeJSONLines[Item any](w io.Writer, items []Item) {
	buffered := bufio.NewWriterSize(w, bufferSize)
	for i := range items {
		writeJSON(buffered, &items[i])
	}
	_ = buffered.Flush()
}

// Listen opens a socket that only this user and root can connect to, in place of that of an agent that has exited.
func Listen(path string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if conn, err := net.Dial("unix", path); err == nil {
		return nil, errors.Join(fmt.Errorf("another agent listens on %s", path), conn.Close())
	}
	if old, err := os.Lstat(path); err == nil && old.Mode().Type()&(fs.ModeSocket|fs.ModeIrregular) != 0 {
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	listener, err := (&net.ListenConfig{Control: restrictSocketMode}).Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	listener.(*net.UnixListener).SetUnlinkOnClose(false) // by then the name may be a successor's
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

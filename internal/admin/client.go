package admin

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/observability/servicestats"
)

// requestTimeout allows for verifying the largest plans.
const requestTimeout = time.Minute

// Client is an Agent at the other end of a socket.
type Client struct {
	path string
	http http.Client
}

var _ Agent = (*Client)(nil)

// NewClient does not connect yet.
func NewClient(path string) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if err != nil {
			if standby, standbyErr := dialStandby(ctx, path); standbyErr == nil {
				return standby, nil
			}
		}
		return conn, err
	}
	return &Client{path, http.Client{Transport: &http.Transport{DialContext: dial}, Timeout: requestTimeout}}
}

func call[Response, Request any](ctx context.Context, c *Client, route string, request Request) (response Response, err error) {
	err = post(ctx, c, route, request, func(body *json.Decoder) error { return body.Decode(&response) })
	return response, err
}

func callList[Item, Request any](ctx context.Context, c *Client, route string, request Request) ([]Item, error) {
	items := []Item{}
	err := post(ctx, c, route, request, func(body *json.Decoder) error {
		for {
			var item Item
			if err := body.Decode(&item); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			items = append(items, item)
		}
	})
	return items, err
}

func post[Request any](ctx context.Context, c *Client, route string, request Request, read func(*json.Decoder) error) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	httpRequest, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://sluice/"+route, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := c.http.Do(httpRequest)
	if err != nil {
		return cmp.Or(ctx.Err(), c.wrapDialError(err))
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK {
		if err := read(json.NewDecoder(bufio.NewReaderSize(response.Body, bufferSize))); err != nil {
			return fmt.Errorf("reading the agent's response: %w", err)
		}
		return nil
	}
	switch body, err = io.ReadAll(response.Body); {
	case err != nil:
		return c.wrapDialError(err)
	case response.StatusCode == http.StatusNotFound:
		return api.NotFoundError(strings.TrimSpace(string(body)))
	}
	return errors.New(strings.TrimSpace(string(body)))
}

func (c *Client) wrapDialError(err error) error {
	if failure, ok := errors.AsType[*os.SyscallError](err); ok {
		err = failure.Err
	} else if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	return fmt.Errorf("no agent answers at %s: %w\nRun this in the agent's container or on its machine, as its user; --admin-socket names another socket", c.path, err)
}

// Services lists Services.
func (c *Client) Services(ctx context.Context, f api.Filter) ([]api.Service, error) {
	return callList[api.Service](ctx, c, "services", f)
}

// Endpoints lists endpoints.
func (c *Client) Endpoints(ctx context.Context, f api.Filter) ([]api.Port, error) {
	return callList[api.Port](ctx, c, "endpoints", f)
}

// Explain describes how connections are handled.
func (c *Client) Explain(ctx context.Context, q api.ExplainRequest) (*api.Explanation, error) {
	return call[*api.Explanation](ctx, c, "explain", q)
}

// Connections lists or sums open connections.
func (c *Client) Connections(ctx context.Context, request api.ConnectionsRequest) (*api.ConnectionList, error) {
	return call[*api.ConnectionList](ctx, c, "connections", request)
}

// WatchActivity returns after the request's duration.
func (c *Client) WatchActivity(ctx context.Context, request api.ActivityRequest) (*api.Activity, error) {
	return call[*api.Activity](ctx, c, "activity", request)
}

// FindOwners names the pods that have some addresses.
func (c *Client) FindOwners(ctx context.Context, request api.OwnersRequest) (map[netip.Addr]api.Owner, error) {
	return call[map[netip.Addr]api.Owner](ctx, c, "owners", request)
}

// Status returns the agent's state.
func (c *Client) Status(ctx context.Context) (*api.Status, error) {
	return call[*api.Status](ctx, c, "status", struct{}{})
}

// GetFreshness says how old the agent's objects are.
func (c *Client) GetFreshness(ctx context.Context) (api.Freshness, error) {
	return call[api.Freshness](ctx, c, "freshness", struct{}{})
}

// ErrNotReady wraps the reason that an agent gives for not being ready.
var ErrNotReady = errors.New("not ready")

// CheckReady returns nil if the agent is ready.
func (c *Client) CheckReady(ctx context.Context) error {
	reason, err := call[string](ctx, c, "ready", struct{}{})
	if reason != "" {
		return fmt.Errorf("%w: %s", ErrNotReady, reason)
	}
	return err
}

// Compare returns the results of a dry run.
func (c *Client) Compare(ctx context.Context) (*api.Comparison, error) {
	return call[*api.Comparison](ctx, c, "compare", struct{}{})
}

// GetArgs returns the agent's command line, without the program's name.
func (c *Client) GetArgs(ctx context.Context) ([]string, error) {
	return call[[]string](ctx, c, "args", struct{}{})
}

// Verify compares the kernel with the plan.
func (c *Client) Verify(ctx context.Context) (*api.Verification, error) {
	return call[*api.Verification](ctx, c, "verify", struct{}{})
}

// Traffic reads the counters.
func (c *Client) Traffic(ctx context.Context, detail model.Name) (*servicestats.Report, error) {
	return call[*servicestats.Report](ctx, c, "traffic", detail)
}

//go:build linux

package lvs

import (
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"github.com/cloudflare/ipvs"
)

// silentClient blocks until it is closed, as a socket does whose reply is lost.
type silentClient struct {
	ipvs.Client
	closed chan struct{}
}

func (c silentClient) Config() (ipvs.Config, error) {
	<-c.closed
	return ipvs.Config{}, net.ErrClosed
}

func (c silentClient) Close() error {
	close(c.closed)
	return nil
}

func TestLostReplyTimesOut(t *testing.T) {
	defer func(timeout time.Duration) { requestTimeout = timeout }(requestTimeout)
	requestTimeout = 10 * time.Millisecond
	conn := Conn{client: silentClient{closed: make(chan struct{})}}
	if _, err := conn.Timeouts(); !errors.Is(err, os.ErrDeadlineExceeded) || conn.client != nil {
		t.Errorf("got error %v and client %v, expected a timeout and no client", err, conn.client)
	}
}

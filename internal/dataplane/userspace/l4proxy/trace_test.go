package l4proxy

import (
	"io"
	"net"
	"testing"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

type recorder chan *Trace

func (recorder) Sample(f *model.Frontend) bool { return f.AffinityTimeout == 0 }
func (r recorder) Record(t *Trace)             { r <- t }

func TestTraces(t *testing.T) {
	traces := make(recorder, 10)
	forEachEngine(t, Options{Tracer: traces}, func(fx *fixture) {
		dead := findFreeAddr(netutil.TCP, fx.ip)
		live := fx.startTCPServer(func(conn *net.TCPConn) {
			must(io.ReadAll(conn))
			must(io.WriteString(conn, "answer"))
		})
		addr := fx.serve(newFrontend(netutil.TCP, dead, live))
		exchange := func() {
			conn := fx.dial(netutil.TCP, addr).(*net.TCPConn)
			must(io.WriteString(conn, "ask"))
			fx.expectEqual(conn.CloseWrite(), nil)
			fx.expectEqual(string(must(io.ReadAll(conn))), "answer")
		}
		exchange()
		got := <-traces
		if len(got.Dials) != 2 || got.Dials[0].Err == nil || got.Dials[1].Backend != live || got.Err != nil ||
			got.BytesToBackend != 3 || got.BytesToClient != 6 || got.Connected.Before(got.Accepted) || got.Ended.Before(got.Connected) {
			fx.t.Errorf("got %+v", got)
		}

		unsampled := newFrontend(netutil.TCP, live)
		unsampled.AffinityTimeout = testTimeout
		fx.Set(unsampled)
		exchange()
		fx.Set(newFrontend(netutil.TCP, dead))
		fx.expectReset(net.Dial("tcp", addr.String()))
		got = <-traces
		fx.expectEqual(got.Err, ErrNoBackend)
		fx.expectEqual(got.Connected.IsZero(), true)
	})
}

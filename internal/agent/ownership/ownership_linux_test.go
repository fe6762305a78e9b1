package ownership

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"sluice/internal/agent/httpserver"
	"sluice/test/framework/sandbox"
)

func TestLockHasOneOwner(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		var ownerCount atomic.Int32
		var contenders sync.WaitGroup
		for range 4 {
			contenders.Go(func() {
				lock := sandbox.Must(OpenLock(""))
				defer lock.Close()
				for acquiredCount := 0; acquiredCount < 20; {
					if !sandbox.Must(lock.TryLock()) {
						continue
					}
					acquiredCount++
					if ownerCount.Add(1) != 1 {
						t.Error("two locks are held at once")
					}
					sandbox.Must(listSubscribers(ownerGroups)) // gives the others time
					ownerCount.Add(-1)
					lock.Unlock()
				}
			})
		}
		contenders.Wait()
	})
}

func TestOnlyAProxysRepliesCount(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		const healthReply = `{"lastUpdated": "2026-01-01T00:00:00Z"}`
		for _, c := range []struct {
			name, address, path, reply, server string
			expectedCount                      int
		}{
			{"default health port", ":10256", "/healthz", healthReply, "", 1},
			{"configured metrics port", "127.0.0.1:9000", "/proxyMode", "ipvs", "", 1},
			{"IPv6", "[::1]:10249", "/proxyMode", "nftables", "", 1},
			{"another program", ":10256", "/healthz", "ok", "", 0},
			{"a Sluice that takes the lock", ":10256", "/healthz", healthReply, httpserver.Name, 0},
			{"an unrelated port", ":9001", "/healthz", healthReply, "", 0},
		} {
			listener := sandbox.Must(net.Listen("tcp", c.address))
			go func() {
				_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					w.Header().Set("Server", c.server)
					if r.URL.Path == c.path {
						_, _ = io.WriteString(w, c.reply)
					}
				}))
			}()
			detector := NewDetector("", "0.0.0.0:9000")
			if found := detector.FindProxies(t.Context()).Descriptions; len(found) != c.expectedCount {
				t.Errorf("%s: found %q, expected %d", c.name, found, c.expectedCount)
			}
			listener.Close()
			if found := detector.FindProxies(t.Context()).Descriptions; len(found) != 0 {
				t.Errorf("%s: found %q after it closed", c.name, found)
			}
		}
	})
}

func TestAdminSocketOfAnotherProcessCounts(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "admin.sock")
		listener := sandbox.Must(net.ListenUnix("unix", &net.UnixAddr{Name: path}))
		assertCount := func(expected int) {
			t.Helper()
			if found := NewDetector(path).FindProxies(t.Context()).Descriptions; len(found) != expected {
				t.Errorf("found %q, expected %d", found, expected)
			}
		}
		assertCount(0)
		holder := exec.Command("sleep", "60")
		holder.ExtraFiles = []*os.File{sandbox.Must(listener.File())}
		sandbox.RequireNoError(t, errors.Join(holder.Start(), holder.ExtraFiles[0].Close(), listener.Close()))
		assertCount(1)
		sandbox.RequireNoError(t, holder.Process.Kill())
		_ = holder.Wait() // it reports the signal
		assertCount(0)
	})
}

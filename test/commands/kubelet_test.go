//go:build linux

package commands

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// execRequest is one command in a simulated pod.
type execRequest struct {
	command        []string
	stdin          io.Reader // nil unless requested
	stdout, stderr io.Writer
}

// podHandler runs a command. An error stands for a failure of the container runtime.
type podHandler func(context.Context, execRequest) (exitStatus int, err error)

// fakeKubelet serves the exec requests that the API server forwards, for any number of nodes.
type fakeKubelet struct {
	port int

	mu                      sync.Mutex
	pods                    map[string]podHandler // without one, the request hangs before the protocol upgrade
	activeCount, peakActive int
}

func startKubelet(t *testing.T, host *testbed.Host) *fakeKubelet {
	k := &fakeKubelet{pods: map[string]podHandler{}}
	mux := http.NewServeMux()
	mux.HandleFunc("/exec/{namespace}/{pod}/sluice", func(w http.ResponseWriter, r *http.Request) { k.serveExec(t.Context(), w, r) })
	server := &httptest.Server{Config: &http.Server{Handler: mux}}
	sandbox.RequireNoError(t, host.Do(func() (err error) {
		server.Listener, err = net.Listen("tcp", ":0")
		return err
	}))
	server.StartTLS()
	t.Cleanup(server.Close)
	k.port = server.Listener.Addr().(*net.TCPAddr).Port
	return k
}

func (k *fakeKubelet) setHandler(pod string, handler podHandler) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.pods[pod] = handler
}

// addActive counts the commands that are producing their output, and returns the most that there have been at once.
func (k *fakeKubelet) addActive(delta int) (peak int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.activeCount += delta
	k.peakActive = max(k.peakActive, k.activeCount)
	return k.peakActive
}

func (k *fakeKubelet) serveExec(ctx context.Context, w http.ResponseWriter, r *http.Request) {
	k.mu.Lock()
	handler := k.pods[r.PathValue("pod")]
	k.mu.Unlock()
	if handler == nil {
		<-ctx.Done()
		return
	}
	if _, err := httpstream.Handshake(r, w, []string{remotecommand.StreamProtocolV4Name}); err != nil {
		return
	}
	created := make(chan func() httpstream.Stream, 5)
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replySent <-chan struct{}) error {
		created <- func() httpstream.Stream { <-replySent; return stream }
		return nil
	})
	if conn == nil {
		return
	}
	defer conn.Close()
	streamCount, streams := 3, map[string]httpstream.Stream{}
	if r.URL.Query().Get(corev1.ExecStdinParam) == "1" {
		streamCount++
	}
	for len(streams) < streamCount {
		select {
		case waitForStream := <-created:
			stream := waitForStream()
			streams[stream.Headers().Get(corev1.StreamType)] = stream
		case <-ctx.Done():
			return
		}
	}
	exitStatus, err := handler(ctx, execRequest{
		r.URL.Query()[corev1.ExecCommandParam], streams[corev1.StreamTypeStdin], streams[corev1.StreamTypeStdout], streams[corev1.StreamTypeStderr],
	})
	_ = json.NewEncoder(streams[corev1.StreamTypeError]).Encode(buildExecStatus(exitStatus, err)) // the client may have timed out
}

func buildExecStatus(exitStatus int, err error) metav1.Status {
	switch {
	case err != nil:
		return metav1.Status{Status: metav1.StatusFailure, Message: err.Error()}
	case exitStatus != 0:
		return metav1.Status{
			Status: metav1.StatusFailure, Reason: remotecommand.NonZeroExitCodeReason, Message: fmt.Sprint("exit status ", exitStatus),
			Details: &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: remotecommand.ExitCodeCauseType, Message: strconv.Itoa(exitStatus)}}},
		}
	}
	return metav1.Status{Status: metav1.StatusSuccess}
}

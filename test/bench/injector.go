//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
)

// eventInjector is a reverse proxy for the API server that adds events to the watch of EndpointSlices.
// An API server that shares a small machine cannot take 1,000 writes a second.
type eventInjector struct {
	kubeconfig string
	server     *http.Server

	mu    sync.Mutex
	watch *io.PipeWriter // the latest
}

func (w *testEnv) startEventInjector() (*eventInjector, error) {
	var listener net.Listener
	target, urlErr := url.Parse(w.api.URL)
	transport, transportErr := w.newAPITransport()
	err := errors.Join(urlErr, transportErr, w.bed.Switch.Do(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(w.bed.Switch.IP[testbed.IPv4], 0).String())
		return err
	}))
	if err != nil {
		return nil, err
	}
	injector := &eventInjector{kubeconfig: w.bed.Path("injector.kubeconfig")}
	injector.server = &http.Server{ReadHeaderTimeout: testbed.DefaultTimeout, Handler: &httputil.ReverseProxy{
		Transport: transport, ModifyResponse: injector.interceptWatch,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(target)
			r.Out.Header.Set("Authorization", "Bearer "+apiserver.ProxyToken)
			r.Out.Header.Set("Accept-Encoding", "identity")
		},
	}}
	go func() { _ = injector.server.Serve(listener) }() // it ends with the server's Close
	return injector, w.bed.WriteFile("injector.kubeconfig", fmt.Appendf(nil,
		`{apiVersion: v1, kind: Config, current-context: c, clusters: [{name: c, cluster: {server: "http://%s"}}], contexts: [{name: c, context: {cluster: c}}]}`, listener.Addr()))
}

// interceptWatch copies a watch by whole frames, so that inject can write between two of them.
func (i *eventInjector) interceptWatch(response *http.Response) error {
	if address := response.Request.URL; !strings.HasSuffix(address.Path, "/endpointslices") || address.Query().Get("watch") != "true" || response.StatusCode != http.StatusOK {
		return nil
	}
	upstream := response.Body
	reader, writer := io.Pipe()
	response.Body, response.ContentLength = reader, -1
	i.mu.Lock()
	defer i.mu.Unlock()
	i.watch = writer
	go func() { writer.CloseWithError(errors.Join(copyFrames(writer, upstream), upstream.Close())) }()
	return nil
}

func copyFrames(to *io.PipeWriter, from io.Reader) error {
	for {
		var frame bytes.Buffer
		if _, err := io.CopyN(&frame, from, 4); err != nil {
			return err
		}
		if _, err := io.CopyN(&frame, from, int64(binary.BigEndian.Uint32(frame.Bytes()))); err != nil {
			return err
		}
		if _, err := to.Write(frame.Bytes()); err != nil {
			return err
		}
	}
}

func (i *eventInjector) inject(slice *discoveryv1.EndpointSlice) error {
	slice.APIVersion, slice.Kind, slice.Namespace, slice.ResourceVersion = discoveryv1.SchemeGroupVersion.String(), "EndpointSlice", metav1.NamespaceDefault, "1"
	slice.Ports[0].Protocol = new(corev1.ProtocolTCP) // the API server's default
	object, encodeErr := runtime.Encode(protobuf.NewSerializer(nil, nil), slice)
	event, err := (&metav1.WatchEvent{Type: "MODIFIED", Object: runtime.RawExtension{Raw: object}}).Marshal()
	i.mu.Lock()
	watch := i.watch
	i.mu.Unlock()
	if watch == nil {
		return errors.New("the proxy does not watch EndpointSlices")
	}
	_, writeErr := watch.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(event))), event...))
	return errors.Join(encodeErr, err, writeErr)
}

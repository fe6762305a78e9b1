package httpserver

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
)

func startServer(t *testing.T, connLimit int) (dial func(clientIP string) net.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := New(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}), NewConnLimiter(connLimit))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return func(clientIP string) net.Conn {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(clientIP)}}).Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		_ = conn.SetDeadline(time.Now().Add(readTimeout / 2))
		return conn
	}
}

func assertStatus(t *testing.T, conn net.Conn, header string, expected int) {
	t.Helper()
	_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: node\r\nPadding: "+header+"\r\n\r\n")
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.StatusCode != expected {
		t.Errorf("got status %d, expected %d", response.StatusCode, expected)
	}
}

func TestOneClientCannotStarveAnother(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs a second loopback address")
	}
	const connLimit = 8
	dial := startServer(t, connLimit)
	probe := dial("127.0.0.1")
	var unfinished []net.Conn
	for range 10 * connLimit {
		unfinished = append(unfinished, dial("127.0.0.2"))
	}
	for i, conn := range unfinished[:len(unfinished)-connLimit+1] {
		if _, err := conn.Read([]byte{0}); os.IsTimeout(err) {
			t.Fatalf("connection %d is still open", i)
		}
	}
	assertStatus(t, probe, "", http.StatusOK)
	assertStatus(t, dial("127.0.0.1"), "", http.StatusOK)
	assertStatus(t, dial("127.0.0.2"), "", http.StatusOK)
}

func TestHeaderSizeIsBounded(t *testing.T) {
	dial := startServer(t, 8)
	assertStatus(t, dial("127.0.0.1"), strings.Repeat("x", maxHeaderBytes/2), http.StatusOK)
	assertStatus(t, dial("127.0.0.1"), strings.Repeat("x", 2*maxHeaderBytes), http.StatusRequestHeaderFieldsTooLarge)
}

package main

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

const (
	serverAddress  = ":8080"
	maxMessageSize = 256
)

// formatReply uses the format of testbed.Reply, so that the testbed's hosts can be clients.
func formatReply(peer net.Addr) []byte {
	client, _, _ := net.SplitHostPort(peer.String())
	return fmt.Appendln(nil, os.Getenv("HOSTNAME"), client, 8080)
}

func serveTCP() error {
	listener, err := net.Listen("tcp", serverAddress)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go serveConnection(conn)
	}
}

func serveConnection(conn net.Conn) {
	defer conn.Close()
	for request := make([]byte, maxMessageSize); ; {
		if _, err := conn.Read(request); err != nil {
			return
		}
		if _, err := conn.Write(formatReply(conn.RemoteAddr())); err != nil {
			return
		}
	}
}

func serveUDP() error {
	conn, err := net.ListenPacket("udp", serverAddress)
	if err != nil {
		return err
	}
	for request := make([]byte, maxMessageSize); ; {
		_, peer, err := conn.ReadFrom(request)
		if err != nil {
			return err
		}
		_, _ = conn.WriteTo(formatReply(peer), peer) // the client counts a loss
	}
}

// serveRegistry serves the part of the distribution API that a pull by digest uses.
func serveRegistry(layoutDirectory string) error {
	return http.ListenAndServe(serverAddress, newRegistryHandler(filepath.Join(layoutDirectory, "blobs", "sha256")))
}

func newRegistryHandler(blobDirectory string) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v2/{name}/{kind}/{digest}", func(w http.ResponseWriter, r *http.Request) {
		if r.PathValue("kind") == "manifests" {
			w.Header().Set("Content-Type", "application/vnd.docker.distribution.manifest.v2+json")
		}
		http.ServeFileFS(w, r, os.DirFS(blobDirectory), strings.TrimPrefix(r.PathValue("digest"), "sha256:"))
	})
	return mux
}

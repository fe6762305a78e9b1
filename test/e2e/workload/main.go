// Workload is the program in the pods of the cluster test.
//
//	workload pause                 holds a pod's namespaces
//	workload server                answers each TCP or UDP request on port 8080
//	workload client ADDRESS...     sends requests to each address, and serves the counts on port 8081
//	workload registry DIRECTORY    serves the blobs of an OCI layout as an image registry, on port 8080
package main

import (
	"log"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	if len(os.Args) < 2 {
		log.Fatal("usage: workload pause|server|client ADDRESS...|registry DIRECTORY")
	}
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	switch role, args := os.Args[1], os.Args[2:]; role {
	case "pause":
	case "server":
		go func() { log.Fatal(serveTCP()) }()
		go func() { log.Fatal(serveUDP()) }()
	case "client":
		go func() { log.Fatal(runClient(args)) }()
	case "registry":
		go func() { log.Fatal(serveRegistry(args[0])) }()
	default:
		log.Fatalf("unknown role %q", role)
	}
	<-terminated
}

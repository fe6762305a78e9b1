package main

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	requestInterval = 250 * time.Millisecond
	// requestTimeout is long, so that a busy machine is not mistaken for a lost packet. TCP retransmits a lost packet; UDP does not.
	requestTimeout = 10 * time.Second
)

// requestCounts is served as JSON.
type requestCounts struct {
	mu        sync.Mutex
	Successes map[string]int // by kind of request and address
	Failures  []string
}

// runClient sends three kinds of request to each address: on new TCP connections, on new UDP flows and on one persistent TCP connection.
func runClient(addresses []string) error {
	counts := &requestCounts{Successes: map[string]int{}}
	for _, address := range addresses {
		go counts.sendRequests("tcp", address, false)
		go counts.sendRequests("udp", address, false)
		go counts.sendRequests("tcp", address, true)
	}
	return http.ListenAndServe(":8081", counts)
}

func (c *requestCounts) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = json.NewEncoder(w).Encode(c) // the test reports a truncated response
}

func (c *requestCounts) sendRequests(network, address string, persistent bool) {
	stream := fmt.Sprintf("%s %s persistent=%t", network, address, persistent)
	c.mu.Lock()
	c.Successes[stream] = 0
	c.mu.Unlock()
	var conn net.Conn
	for range time.Tick(requestInterval) {
		var err error
		if conn == nil {
			conn, err = net.DialTimeout(network, address, requestTimeout)
		}
		if err == nil {
			err = exchangeMessage(conn)
		}
		if conn != nil && (err != nil || !persistent) {
			conn.Close()
			conn = nil
		}
		c.recordResult(stream, err)
	}
}

func (c *requestCounts) recordResult(stream string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.Failures = append(c.Failures, fmt.Sprintf("%s %s: %v", time.Now().Format(time.StampMilli), stream, err))
	} else {
		c.Successes[stream]++
	}
}

func exchangeMessage(conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(requestTimeout)); err != nil {
		return err
	}
	if _, err := conn.Write([]byte("?\n")); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, maxMessageSize))
	return err
}

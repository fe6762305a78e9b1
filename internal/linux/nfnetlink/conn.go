//go:build linux

// Package nfnetlink frames netfilter's netlink messages, for nftables, conntrack and ipset.
package nfnetlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	headerSize = 4 // struct nfgenmsg
	// The kernel fills a dump's datagrams up to the reader's buffer, but never past 32 KiB.
	// Some dumps start over for each datagram, so the largest is by far the fastest.
	datagramSize = 32 << 10
	// The send buffer only limits the size of a batch; it reserves nothing.
	sendBufferSize = 256 << 20
)

// replyTimeout bounds each wait for a reply. The kernel queues replies while the
// request is sent, so only a lost one reaches it. Tests shorten it.
var replyTimeout = 30 * time.Second

// Message is one request or reply.
type Message struct {
	Subsystem, Command uint8
	Flags              netlink.HeaderFlags
	Family             uint8
	Attrs              Attrs
}

func (m Message) encode(flags netlink.HeaderFlags, resource uint16) netlink.Message {
	data := append(make([]byte, 0, headerSize+len(m.Attrs)), m.Family, unix.NFNETLINK_V0)
	return netlink.Message{
		Header: netlink.Header{
			Type:  netlink.HeaderType(m.Subsystem)<<8 | netlink.HeaderType(m.Command),
			Flags: netlink.Request | m.Flags | flags,
		},
		Data: append(binary.BigEndian.AppendUint16(data, resource), m.Attrs...),
	}
}

// Decode reads a reply or a notification.
func Decode(m netlink.Message) Message {
	decoded := Message{Subsystem: uint8(m.Header.Type >> 8), Command: uint8(m.Header.Type), Flags: m.Header.Flags}
	if len(m.Data) >= headerSize {
		decoded.Family, decoded.Attrs = m.Data[0], m.Data[headerSize:]
	}
	return decoded
}

// Conn is a persistent socket, for one goroutine. The zero Conn is ready: it opens
// the socket on first use, and again after an error that may have left replies unread.
type Conn struct{ socket *netlink.Conn }

// Dial opens a netfilter socket.
func Dial() (*netlink.Conn, error) {
	return netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: datagramSize})
}

func (c *Conn) open() error {
	if c.socket != nil {
		return nil
	}
	socket, err := Dial()
	if err != nil {
		return err
	}
	c.socket = socket
	// Without CapAcknowledge an error would quote the whole request.
	if err = socket.SetOption(netlink.CapAcknowledge, true); err == nil {
		err = socket.SetWriteBuffer(sendBufferSize)
	}
	return c.closeOnError(err)
}

func (c *Conn) closeOnError(err error) error {
	if err != nil {
		_ = c.Close()
	}
	return err
}

// Close closes the socket, if it is open.
func (c *Conn) Close() error {
	if c.socket == nil {
		return nil
	}
	socket := c.socket
	c.socket = nil
	return socket.Close()
}

// PortID is the sender that the kernel names in notifications of this socket's changes.
func (c *Conn) PortID() (uint32, error) {
	if err := c.open(); err != nil {
		return 0, err
	}
	return c.socket.PID(), nil
}

// Do sends a request that has no reply but its acknowledgement.
func (c *Conn) Do(request Message) error {
	_, err := c.execute(request.encode(netlink.Acknowledge, 0))
	return err
}

func (c *Conn) execute(request netlink.Message) ([]netlink.Message, error) {
	if err := c.send(request); err != nil {
		return nil, err
	}
	replies, err := c.receive()
	if errors.Is(err, os.ErrDeadlineExceeded) { // a late reply must not be mistaken for the next request's
		_ = c.Close()
	}
	return replies, err
}

func (c *Conn) send(request netlink.Message) error {
	if err := c.open(); err != nil {
		return err
	}
	_, err := c.socket.Send(request)
	return c.closeOnError(err)
}

func (c *Conn) receive() ([]netlink.Message, error) {
	if err := c.socket.SetReadDeadline(time.Now().Add(replyTimeout)); err != nil {
		return nil, err
	}
	return c.socket.Receive()
}

// Batch sends requests to one subsystem, which applies all of them or none.
func (c *Conn) Batch(requests []Message) error { return c.batch(requests, true) }

// DryRun is like Batch, but applies none: the kernel undoes a batch that has no end.
func (c *Conn) DryRun(requests []Message) error { return c.batch(requests, false) }

func (c *Conn) batch(requests []Message, commit bool) error {
	if len(requests) == 0 {
		return nil
	}
	if err := c.open(); err != nil {
		return err
	}
	subsystem := uint16(requests[0].Subsystem)
	batch := make([]netlink.Message, 0, len(requests)+2)
	batch = append(batch, Message{Command: unix.NFNL_MSG_BATCH_BEGIN}.encode(0, subsystem))
	for _, request := range requests {
		batch = append(batch, request.encode(0, 0))
	}
	// Every error, a failed commit's too, is queued before the last request's acknowledgement.
	batch[len(requests)].Header.Flags |= netlink.Acknowledge
	if commit {
		batch = append(batch, Message{Command: unix.NFNL_MSG_BATCH_END}.encode(0, subsystem))
	}
	if _, err := c.socket.SendMessages(batch); err != nil {
		return c.closeOnError(fmt.Errorf("sending a batch of %d: %w", len(requests), err))
	}
	_, err := c.receive()
	return c.closeOnError(err)
}

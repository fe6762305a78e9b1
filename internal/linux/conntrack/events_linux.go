package conntrack

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

const (
	eventBufferSize = 8 << 20
	maxEventSize    = 4 << 10
	// drainTimeout is how long Receive goes on after its context has ended, for the packets that are still in the stack.
	drainTimeout = 20 * time.Millisecond
)

// Subscription receives the events of connections that begin while it is open. The kernel builds
// events only while some program subscribes, so a closed Subscription costs nothing.
type Subscription struct{ socket *netlink.Conn }

// Subscribe subscribes to Refused, and to Created if withCreated is true.
func Subscribe(withCreated bool) (*Subscription, error) {
	if enabled, err := ReadSysctl("events"); err != nil || enabled == 0 {
		return nil, errors.Join(errors.New("the sysctl net.netfilter.nf_conntrack_events is 0 or missing"), err)
	}
	filter, err := assembleUnrepliedFilter()
	if err != nil {
		return nil, err
	}
	socket, err := nfnetlink.Dial()
	if err != nil {
		return nil, err
	}
	err = errors.Join(socket.SetBPF(filter), socket.SetReadBuffer(eventBufferSize), socket.JoinGroup(unix.NFNLGRP_CONNTRACK_DESTROY))
	if withCreated {
		err = errors.Join(err, socket.JoinGroup(unix.NFNLGRP_CONNTRACK_NEW))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("subscribing to conntrack events: %w", err), socket.Close())
	}
	return &Subscription{socket}, nil
}

// assembleUnrepliedFilter drops the events of connections that have had a reply, before they can wake the process.
func assembleUnrepliedFilter() ([]bpf.RawInstruction, error) {
	const firstAttrOffset, attrHeaderSize = unix.NLMSG_HDRLEN + 4, 4
	return bpf.Assemble([]bpf.Instruction{
		bpf.LoadConstant{Dst: bpf.RegA, Val: firstAttrOffset},
		bpf.LoadConstant{Dst: bpf.RegX, Val: attrStatus},
		bpf.LoadExtension{Num: bpf.ExtNetlinkAttr},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0, SkipTrue: 4},
		bpf.TAX{},
		bpf.LoadIndirect{Off: attrHeaderSize, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: kernel.StatusSeenReply, SkipTrue: 1},
		bpf.RetConstant{Val: math.MaxUint32},
		bpf.RetConstant{Val: 0},
	})
}

// Receive calls visit with each event until ctx ends, and may be called once. The entry is valid only until visit returns.
// isComplete is false if events were lost, because they came faster than they were read.
func (s *Subscription) Receive(ctx context.Context, visit func(Event, *Entry)) (isComplete bool, err error) {
	defer context.AfterFunc(ctx, func() { _ = s.socket.SetReadDeadline(time.Now().Add(drainTimeout)) })() // it fails only after Close
	var entry Entry
	isComplete = true
	read := nfnetlink.ReadDatagram
	for buffer := make([]byte, maxEventSize); ; {
		datagram, err := read(s.socket, buffer)
		switch {
		case errors.Is(err, unix.ENOBUFS):
			isComplete = false
		case errors.Is(err, os.ErrDeadlineExceeded): // a busy process may still have events queued
			// Leaving a group that was never joined succeeds.
			if err := errors.Join(s.socket.LeaveGroup(unix.NFNLGRP_CONNTRACK_DESTROY), s.socket.LeaveGroup(unix.NFNLGRP_CONNTRACK_NEW)); err != nil {
				return false, fmt.Errorf("unsubscribing from conntrack events: %w", err)
			}
			read = readQueuedDatagram
		case errors.Is(err, unix.EAGAIN):
			return isComplete, nil
		case err != nil:
			return false, fmt.Errorf("reading conntrack events: %w", err)
		}
		for encoded := range nfnetlink.SplitDatagram(datagram) {
			message := nfnetlink.Decode(encoded)
			switch _, ok := parseEntry(message, &entry); {
			case ok && message.Command == commandNew:
				visit(Created, &entry)
			case ok && entry.Protocol == netutil.TCP && entry.State == Closed: // Linux 5.11 added the state to this event
				visit(Refused, &entry)
			}
		}
	}
}

// readQueuedDatagram ignores the read deadline, and returns EAGAIN if the queue is empty.
func readQueuedDatagram(socket *netlink.Conn, buffer []byte) ([]byte, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	var length int
	var readErr error
	err = raw.Control(func(fd uintptr) { length, _, readErr = unix.Recvfrom(int(fd), buffer, unix.MSG_DONTWAIT) })
	return buffer[:max(length, 0)], errors.Join(err, readErr)
}

// Close ends the subscription.
func (s *Subscription) Close() error { return s.socket.Close() }

//go:build linux

package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// watchBufferSize has room for a neighbour's large transaction, whose notifications come all at once.
const watchBufferSize = 32 << 20

// Watcher notices when another program changes some tables.
type Watcher struct {
	socket *netlink.Conn
	closed atomic.Bool
	err    atomic.Pointer[error]
}

// GetPortID returns the sender that notifications of this Conn's commits name.
func (c *Conn) GetPortID() (uint32, error) { return c.socket.PortID() }

// Watch calls onChange, once, when anything but this Conn changes one of the tables,
// apart from the elements of ignoredSets.
// While it lasts, the kernel builds a notification for each element that anyone writes.
func (c *Conn) Watch(tables []Table, onChange func(), ignoredSets ...*Set) (*Watcher, error) {
	self, err := c.GetPortID()
	if err != nil {
		return nil, err
	}
	socket, err := nfnetlink.Dial()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(ignoreSender(socket, self), socket.SetReadBuffer(watchBufferSize), socket.JoinGroup(unix.NFNLGRP_NFTABLES)); err != nil {
		return nil, errors.Join(fmt.Errorf("watching nftables: %w", err), socket.Close())
	}
	w := &Watcher{socket: socket}
	go func() {
		err := w.waitForChange(tables, ignoredSets)
		if !w.closed.Load() {
			w.err.Store(&err)
			onChange()
		}
	}()
	return w, nil
}

// ignoreSender drops the notifications of our own transactions in the kernel, before it can wake anyone.
func ignoreSender(socket *netlink.Conn, portID uint32) error {
	const senderOffset = 12 // of nlmsg_pid, which the filter reads in network order
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: senderOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: binary.BigEndian.Uint32(Number(portID)), SkipFalse: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: math.MaxUint32},
	})
	if err != nil {
		return err
	}
	return socket.SetBPF(filter)
}

func (w *Watcher) waitForChange(tables []Table, ignoredSets []*Set) error {
	for {
		for notification, err := range w.socket.ReceiveIter() {
			if err != nil {
				return fmt.Errorf("lost track of nftables changes: %w", err)
			}
			message := nfnetlink.Decode(notification)
			isElement := message.Command == unix.NFT_MSG_DELSETELEM || message.Command == unix.NFT_MSG_NEWSETELEM
			if isElement && slices.ContainsFunc(ignoredSets, func(s *Set) bool {
				return s.Name == message.Attrs.Get(unix.NFTA_SET_ELEM_LIST_SET).AsText()
			}) {
				continue
			}
			for _, t := range tables {
				if t.owns(message) {
					return fmt.Errorf("another program changed nftables table %s", t)
				}
			}
		}
	}
}

// Err returns the reason for which onChange was called, or nil.
func (w *Watcher) Err() error {
	if err := w.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Close stops watching.
func (w *Watcher) Close() error {
	w.closed.Store(true)
	return w.socket.Close()
}

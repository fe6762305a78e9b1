package l4proxy

import (
	"errors"
	"net/netip"
	"time"

	"sluice/internal/model"
)

// Tracer follows some TCP connections. Its methods may be called concurrently,
// and must neither block nor call the relay.
type Tracer interface {
	// Sample is asked about each connection that is admitted.
	Sample(*model.Frontend) bool
	// Record is given each sampled connection, once it has ended. It may keep the Trace.
	Record(*Trace)
}

// Trace records one TCP connection.
type Trace struct {
	Frontend *model.Frontend
	Client   netip.AddrPort
	Accepted time.Time
	Dials    []Dial // in order; only the last can have succeeded
	// Bytes were copied from Connected, which is zero if no backend answered, until Ended.
	Connected, Ended              time.Time
	BytesToBackend, BytesToClient int64
	Err                           error // nil if both sides closed in order
}

// The errors with which a connection ends, besides ErrFull.
var (
	ErrNoBackend = errors.New("no backend answered")
	ErrReset     = errors.New("a peer reset the connection, or vanished")
	ErrShutdown  = errors.New("the relay has stopped")
)

func (t *Trace) add(dial Dial) {
	t.Dials = append(t.Dials, dial)
	if dial.Err == nil {
		t.Connected = dial.StartedAt.Add(dial.Duration)
	}
}

//go:build linux

package legacy

import (
	"encoding/binary"
	"errors"
	"hash/fnv"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/dataplane/nftables"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// The types of stored format 1. Ports are in network byte order, and times in jiffies.
type (
	// A flow has two entries, each under the tuple of the packets that it translates.
	flowKey struct {
		Src, Dst     [16]byte
		Sport, Dport uint16
		Protocol     netutil.Protocol
		FromBackend  bool
		_            uint16
	}
	flowValue struct {
		Addr         [16]byte // the client's new destination, or the backend's new source
		Sport, Dport uint16
		SentFlags    uint8
		_            [3]byte
		LastSeen     uint64
		_            uint64
	}
	affinityKey struct {
		Client    [16]byte
		OwnerHash uint64
	}
	affinityValue struct {
		_       uint32
		Port    uint16
		_       uint16
		Addr    [16]byte
		Expires uint64
	}
	// variables is the beginning of the programs' .bss section.
	variables struct {
		Lease                                                   uint64 // the programs take new flows until then
		_                                                       [3]uint32
		JiffiesPerSecond                                        uint32
		HandshakeTimeout, EstablishedTimeout, HalfClosedTimeout uint64
	}
)

// The bits of flowValue.SentFlags.
const sentACK, sentFIN, sentRST = 2, 4, 8

// state is the maps of the attached legacy programs. A nil state stands for a node without them.
type state struct{ flows, affinity, bss *ebpf.Map }

func openState() (*state, error) {
	attached, err := attach.LegacyNAT.FindAttached()
	for _, pair := range attached {
		s := &state{}
		for name, m := range map[string]**ebpf.Map{"sluice1_flows": &s.flows, "sluice1_bound": &s.affinity, ".bss": &s.bss} {
			var openErr error
			*m, openErr = attach.OpenMap(pair.Ingress, name)
			if !attach.IsInaccessible(openErr) {
				err = errors.Join(err, attach.IgnoreDeleted(openErr))
			}
		}
		if s.flows != nil && s.affinity != nil && s.bss != nil {
			return s, err
		}
		s.close()
	}
	return nil, err
}

func (s *state) close() {
	if s != nil {
		_, _, _ = s.flows.Close(), s.affinity.Close(), s.bss.Close()
	}
}

// readVariables also returns the current time.
func (s *state) readVariables() (v variables, now uint64, err error) {
	data, err := s.bss.LookupBytes(uint32(0))
	if err != nil {
		return v, 0, err
	}
	if _, err := binary.Decode(data, binary.NativeEndian, &v); err != nil {
		return v, 0, err
	}
	high, highErr := readJiffies(32)
	low, lowErr := readJiffies(0)
	return v, uint64(high)<<32 | uint64(low), errors.Join(highErr, lowErr)
}

// readJiffies returns 32 bits of the kernel's tick count, which only a program can read.
func readJiffies(shift int32) (uint32, error) {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.Syscall, Flags: unix.BPF_F_SLEEPABLE,
		Instructions: asm.Instructions{asm.FnJiffies64.Call(), asm.RSh.Imm(asm.R0, shift), asm.Return()},
	})
	if err != nil {
		return 0, err
	}
	defer program.Close()
	return program.Run(&ebpf.RunOptions{})
}

// expireLease writes to mapped memory, since a map update would overwrite the variables that the programs change.
func (s *state) expireLease() error {
	if s == nil {
		return nil
	}
	memory, err := s.bss.Memory()
	if err == nil {
		_, err = memory.WriteAt(make([]byte, 8), 0)
	}
	return err
}

func (s *state) readAffinity(p *model.Plan) (entries []nftables.AffinityEntry, err error) {
	if s == nil {
		return nil, nil
	}
	v, now, err := s.readVariables()
	if err != nil || v.Lease == 0 { // an earlier process has imported them
		return nil, err
	}
	owners := map[uint64]model.PortName{}
	for _, change := range p.Frontends {
		if change.New.AffinityTimeout != 0 {
			hash := fnv.New64a()
			hash.Write([]byte(change.New.Owner.String()))
			owners[hash.Sum64()] = change.New.Owner
		}
	}
	err = bpf.ReadMap(s.affinity, func(key *affinityKey, value *affinityValue) {
		if owner, found := owners[key.OwnerHash]; found && value.Expires > now {
			entries = append(entries, nftables.AffinityEntry{
				Client: netip.AddrFrom16(key.Client).Unmap(), Owner: owner, Backend: bpf.DecodeAddrPort(value.Addr, value.Port),
				Timeout: time.Duration(value.Expires-now) * (time.Second / time.Duration(v.JiffiesPerSecond)),
			})
		}
	})
	return entries, err
}

// readUDPFlows maps each translated tuple, which is what conntrack has seen, to the tuple that the client sends.
func (s *state) readUDPFlows() (map[conntrack.Tuple]conntrack.Tuple, error) {
	if s == nil {
		return nil, nil
	}
	v, now, err := s.readVariables()
	if err != nil || v.Lease < now { // nftables serves UDP already
		return nil, err
	}
	originals := map[conntrack.Tuple]conntrack.Tuple{}
	return originals, bpf.ReadMap(s.flows, func(key *flowKey, value *flowValue) {
		if key.Protocol == netutil.UDP && !key.FromBackend {
			translated := conntrack.Tuple{Source: bpf.DecodeAddrPort(key.Src, value.Sport), Destination: bpf.DecodeAddrPort(value.Addr, value.Dport)}
			originals[translated] = conntrack.Tuple{Source: bpf.DecodeAddrPort(key.Src, key.Sport), Destination: bpf.DecodeAddrPort(key.Dst, key.Dport)}
		}
	})
}

// countConnections returns the number of TCP connections that are neither closed nor timed out.
func (s *state) countConnections() (connectionCount int, err error) {
	v, now, err := s.readVariables()
	if err != nil {
		return 0, err
	}
	err = bpf.ReadMap(s.flows, func(key *flowKey, client *flowValue) {
		replyKey := flowKey{Src: client.Addr, Dst: key.Src, Sport: client.Dport, Dport: client.Sport, Protocol: key.Protocol, FromBackend: true}
		var backend flowValue
		if key.Protocol == netutil.TCP && !key.FromBackend && s.flows.Lookup(&replyKey, &backend) == nil &&
			max(client.LastSeen, backend.LastSeen)+v.getTimeout(client.SentFlags, backend.SentFlags) > now {
			connectionCount++
		}
	})
	return connectionCount, err
}

func (v *variables) getTimeout(clientFlags, backendFlags uint8) uint64 {
	switch either, both := clientFlags|backendFlags, clientFlags&backendFlags; {
	case either&sentRST != 0 || both&sentFIN != 0:
		return 0
	case both&sentACK == 0:
		return v.HandshakeTimeout
	case either&sentFIN != 0:
		return v.HalfClosedTimeout
	}
	return v.EstablishedTimeout
}

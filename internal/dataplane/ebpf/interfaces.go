//go:build linux

package ebpf

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/model"
)

// hasEthernetHeader lists the link types that get the programs.
var hasEthernetHeader = map[string]bool{"ether": true, "none": false, "ipip": false, "sit": false, "tunnel6": false, "ppp": false}

// clsactDelay lets a CNI plugin finish with a new interface first. The bandwidth
// plugin adds an ingress qdisc, and would fail the pod if clsact had taken its handle.
const clsactDelay = 3 * time.Second

// interfaceManager keeps the tc programs on every interface that is up. An event costs work for its own interface only.
type interfaceManager struct {
	objects *bpf.BPFObjects
	pods    model.LocalTrafficDetector
	tcx     bool

	mu     sync.Mutex
	states map[int]interfaceState // by index; only run writes it
}

type interfaceState struct {
	name            string
	record          bpf.BPFInterface
	ingress, egress ebpf.ProgramID // 0 unless attached
	attachErr       error
}

var errDelayed = errors.New("the programs are attached 3 s after an interface appears")

func newInterfaceManager(objects *bpf.BPFObjects, pods model.LocalTrafficDetector) *interfaceManager {
	return &interfaceManager{objects: objects, pods: pods, tcx: attach.HasTCX(), states: map[int]interfaceState{}}
}

// run follows the interfaces until ctx ends or events are lost.
func (m *interfaceManager) run(ctx context.Context) error {
	const socketBufferSize = 4 << 20
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	events, delayed := make(chan netlink.LinkUpdate), make(chan int)
	err := netlink.LinkSubscribeWithOptions(events, ctx.Done(), netlink.LinkSubscribeOptions{ReceiveBufferSize: socketBufferSize})
	if err != nil {
		return err
	}
	defer func() {
		cancel()
		for range events { //nolint:revive // the subscription ends only once its last event is received
		}
	}()
	for err = m.syncAll(ctx); err == nil && ctx.Err() == nil; {
		select {
		case event, open := <-events:
			if !open {
				return errors.New("interface events were lost")
			}
			err = m.handleEvent(ctx, event, delayed)
		case index := <-delayed:
			if link, linkErr := netlink.LinkByIndex(index); linkErr == nil {
				err = m.syncInterface(link, true)
			}
		}
	}
	return err
}

func (m *interfaceManager) syncAll(ctx context.Context) error {
	links, err := attach.ListLinks()
	if err != nil {
		return err
	}
	deleted := map[uint32]struct{}{}
	err = bpf.ReadMap(m.objects.SluiceIfaces, func(index *uint32, _ *bpf.BPFInterface) { deleted[*index] = struct{}{} })
	for _, link := range links {
		delete(deleted, uint32(link.Attrs().Index))
		if ctx.Err() == nil {
			err = errors.Join(err, m.syncInterface(link, true))
		}
	}
	for index := range deleted {
		m.deleteInterface(int(index))
	}
	return err
}

func (m *interfaceManager) handleEvent(ctx context.Context, event netlink.LinkUpdate, delayed chan<- int) error {
	index := event.Attrs().Index
	if event.Family == unix.AF_BRIDGE { // a bridge's own event about its port
		return nil
	}
	if event.Header.Type == unix.RTM_DELLINK {
		m.deleteInterface(index)
		return nil
	}
	_, wasKnown := m.states[index]
	err := m.syncInterface(event.Link, m.tcx)
	if !wasKnown && errors.Is(m.states[index].attachErr, errDelayed) {
		time.AfterFunc(clsactDelay, func() {
			select {
			case delayed <- index:
			case <-ctx.Done():
			}
		})
	}
	return err
}

func (m *interfaceManager) syncInterface(link netlink.Link, attachNow bool) error {
	attrs := link.Attrs()
	state, known := m.states[attrs.Index]
	if attrs.Flags&net.FlagLoopback != 0 || !known && attrs.Flags&net.FlagUp == 0 {
		return nil
	}
	state.name, state.record = attrs.Name, m.buildRecord(link)
	if err := m.objects.SluiceIfaces.Put(uint32(attrs.Index), &state.record); err != nil {
		return fmt.Errorf("recording interface %q: %w", attrs.Name, err)
	}
	if state.ingress == 0 && attachNow {
		state.ingress, state.egress, state.attachErr = m.attachPrograms(attrs)
	} else if !known {
		state.attachErr = errDelayed
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.states[attrs.Index] = state
	return nil
}

func (m *interfaceManager) deleteInterface(index int) {
	_ = m.objects.SluiceIfaces.Delete(uint32(index)) // an interface that was never up has no record
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.states, index)
}

func (m *interfaceManager) buildRecord(link netlink.Link) bpf.BPFInterface {
	attrs := link.Attrs()
	record := bpf.BPFInterface{
		MasterIfindex:      uint32(attrs.MasterIndex),
		IsVeth:             link.Type() == "veth",
		IsBridge:           link.Type() == "bridge",
		IsMultipointTunnel: attrs.EncapType != "ether" && attrs.EncapType != "none" && attrs.Flags&net.FlagPointToPoint == 0,
		MatchesPodDetector: m.pods.Matches(netip.Addr{}, attrs.Name),
	}
	_, _ = binary.Decode(attrs.HardwareAddr, binary.NativeEndian, &record.Mac) // it stays zero without an Ethernet address
	return record
}

func (m *interfaceManager) attachPrograms(attrs *netlink.LinkAttrs) (ingressID, egressID ebpf.ProgramID, err error) {
	ethernet, supported := hasEthernetHeader[attrs.EncapType]
	if !supported {
		return 0, 0, fmt.Errorf("the link type %s is not supported", attrs.EncapType)
	}
	ingress, egress := m.objects.SluiceInIp, m.objects.SluiceOutIp
	if ethernet {
		ingress, egress = m.objects.SluiceInEth, m.objects.SluiceOutEth
	}
	hooks := attach.FlowCache.GetHooks(attrs.Index, m.tcx)
	if err = hooks.Egress.Attach(egress); err == nil {
		err = hooks.Ingress.Attach(ingress)
	}
	if err != nil {
		return 0, 0, err
	}
	egressID, err = attach.GetID(egress)
	if err == nil {
		ingressID, err = attach.GetID(ingress)
	}
	return ingressID, egressID, err
}

func (m *interfaceManager) copyStates() map[int]interfaceState {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.states)
}

// verify describes each interface from which a program has been detached.
func (m *interfaceManager) verify() (differences []string, err error) {
	for index, state := range m.copyStates() {
		if state.ingress == 0 {
			continue
		}
		hooks := attach.FlowCache.GetHooks(index, m.tcx)
		hasIngress, ingressErr := attach.IsAttached(hooks.Ingress, state.ingress)
		hasEgress, egressErr := attach.IsAttached(hooks.Egress, state.egress)
		if err := attach.IgnoreDeleted(errors.Join(ingressErr, egressErr)); err != nil {
			return nil, err
		}
		if hasIngress && hasEgress {
			continue
		}
		if _, err := netlink.LinkByIndex(index); err == nil {
			differences = append(differences, fmt.Sprintf("a tc program is missing from interface %q", state.name))
		}
	}
	slices.Sort(differences)
	return differences, nil
}

func (m *interfaceManager) getStatus() (acceleratedCount int, unaccelerated []dataplane.UnacceleratedInterface) {
	for index, state := range m.copyStates() {
		if reasons := m.listObstacles(index, state); len(reasons) == 0 {
			acceleratedCount++
		} else {
			unaccelerated = append(unaccelerated, dataplane.UnacceleratedInterface{Name: state.name, Reason: strings.Join(reasons, "; ")})
		}
	}
	slices.SortFunc(unaccelerated, func(a, b dataplane.UnacceleratedInterface) int { return cmp.Compare(a.Name, b.Name) })
	return acceleratedCount, unaccelerated
}

var hookDescriptions = []struct {
	flag bpf.BPFHookFlag
	text string
}{
	{bpf.BPFHookFlagHOOK_TC_INGRESS, "another tc program or filter at ingress"},
	{bpf.BPFHookFlagHOOK_NETDEV_INGRESS, "an nftables chain or flowtable at ingress"},
	{bpf.BPFHookFlagHOOK_TC_EGRESS, "another tc program or filter at egress"},
	{bpf.BPFHookFlagHOOK_NETDEV_EGRESS, "an nftables chain at egress"},
}

// listObstacles returns the reasons for which packets that enter or leave by an interface are not cached.
func (m *interfaceManager) listObstacles(index int, state interfaceState) (reasons []string) {
	if state.attachErr != nil {
		return []string{state.attachErr.Error()}
	}
	// The program runs the same tests as the egress program does, on an empty frame of that interface.
	const ethernetHeaderSize = 14
	skb := struct {
		Before  [10]uint32 // the fields of __sk_buff up to ifindex
		Ifindex uint32
	}{Ifindex: uint32(index)}
	flags, err := m.objects.SluiceHooks.Run(&ebpf.RunOptions{Data: make([]byte, ethernetHeaderSize), Context: skb})
	if err != nil {
		return []string{err.Error()}
	}
	for _, description := range hookDescriptions {
		if bpf.BPFHookFlag(flags)&description.flag != 0 {
			reasons = append(reasons, description.text)
		}
	}
	if state.record.IsMultipointTunnel {
		reasons = append(reasons, "at egress, a tunnel without a remote address needs each packet's route")
	}
	return reasons
}

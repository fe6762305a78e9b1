//go:build linux

package nftables

import (
	"hash/crc32"
	"math"

	"sluice/internal/model"
)

// servicePortIDs gives each Service port with affinity the ID that its affinity entries
// are stored under. That is a hash of its name, so that the next process finds
// them again, or the next free number where two names collide.
type servicePortIDs struct {
	byName map[model.PortName]*servicePortID
	used   map[uint32]bool
}

type servicePortID struct {
	id        uint32
	userCount int
}

func newServicePortIDs() servicePortIDs {
	return servicePortIDs{byName: map[model.PortName]*servicePortID{}, used: map[uint32]bool{0: true, math.MaxUint32: true}}
}

// hashPortName is a stored format, and so is PortName.String.
func hashPortName(name model.PortName) uint32 { return crc32.ChecksumIEEE([]byte(name.String())) }

// getAffinityOwner gives a port's ranges their own affinity entries, which name a backend without its port.
func getAffinityOwner(rule *model.ForwardingRule) model.PortName {
	if rule.HasRanges {
		return model.PortName{Service: rule.Owner.Service, Port: rule.Owner.Port + " range"}
	}
	return rule.Owner
}

// getID returns the ID of a rule that has a user, or 0 if it has no affinity.
func (p servicePortIDs) getID(rule *model.ForwardingRule) uint32 {
	if rule.AffinityTimeout == 0 {
		return 0
	}
	return p.byName[getAffinityOwner(rule)].id
}

// addUsers changes the user count of a Service port's ID by delta.
func (p servicePortIDs) addUsers(name model.PortName, delta int) {
	port := p.byName[name]
	if port == nil {
		port = &servicePortID{id: hashPortName(name)}
		for p.used[port.id] {
			port.id++
		}
		p.byName[name], p.used[port.id] = port, true
	}
	port.userCount += delta
	if port.userCount == 0 {
		delete(p.byName, name)
		delete(p.used, port.id)
	}
}

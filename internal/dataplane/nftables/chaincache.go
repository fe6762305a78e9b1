//go:build linux

package nftables

import "sluice/internal/linux/nft"

// maxIdleEntries is how many unused entries of a chainCache may stay until the next CollectGarbage.
// Each new chain has the kernel validate all chains, and a rollout passes through the same few.
const maxIdleEntries = 128

// chainCache counts the users of chains that frontends share.
type chainCache[K comparable] struct {
	// addChains adds a key's chains and the verdict map element that leads there. No sequence
	// number comes twice, so a packet in flight cannot take one entry for another.
	addChains func(tx *nft.Tx, key K, sequence uint32) cachedChains

	entries      map[K]*cacheEntry
	idleCount    int
	lastSequence uint32
}

// cachedChains is what addChains has added.
type cachedChains struct {
	id       uint32 // the key in dispatch
	dispatch *nft.Set
	chains   []nft.Chain
}

type cacheEntry struct {
	cachedChains
	sequence  uint32
	userCount int
}

// ensure adds the chains of key, with no user, unless they exist.
func (c *chainCache[K]) ensure(tx *nft.Tx, key K) {
	if c.entries[key] != nil {
		return
	}
	if c.entries == nil {
		c.entries = map[K]*cacheEntry{}
	}
	c.lastSequence++
	c.idleCount++
	c.entries[key] = &cacheEntry{cachedChains: c.addChains(tx, key, c.lastSequence), sequence: c.lastSequence}
}

// addUsers changes the user count of an existing key by delta.
func (c *chainCache[K]) addUsers(key K, delta int) {
	entry := c.entries[key]
	if entry.userCount == 0 {
		c.idleCount--
	}
	entry.userCount += delta
	if entry.userCount == 0 {
		c.idleCount++
	}
}

// addExisting adds the chains of an existing key again, to a transaction that describes the expected state.
func (c *chainCache[K]) addExisting(tx *nft.Tx, key K) { c.addChains(tx, key, c.entries[key].sequence) }

// prune deletes the unused entries, if there are more than maxIdle.
func (c *chainCache[K]) prune(conn *nft.Conn, maxIdle int) error {
	if c.idleCount <= maxIdle {
		return nil
	}
	var unlink, remove nft.Tx
	for key, entry := range c.entries {
		if entry.userCount == 0 {
			unlink.DeleteElement(entry.dispatch, nft.Number(entry.id))
			remove.DeleteChains(entry.chains...)
			delete(c.entries, key)
		}
	}
	c.idleCount = 0
	if err := conn.Commit(&unlink); err != nil {
		return err
	}
	return conn.Commit(&remove)
}

//go:build linux

package xtables

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
)

// Checksum is a chain with one rule that identifies the version of a table's contents. It detects, at
// constant cost, that the table was flushed or restored from an outdated iptables-save snapshot.
//
// Every commit deletes the previous rule and appends the next, so a commit to a table
// that was replaced in the meantime fails, and cannot hide the replacement.
//
// The version is the name of a list of the recent match. The kernel shows such a list in /proc while a
// rule refers to it, whereas the legacy back end returns a rule only with a copy of the whole table.
// No packet reaches the chain.
type Checksum struct {
	Tool  Tool
	Table Table
	Chain string

	version string // in the kernel; empty if unknown
}

func (c *Checksum) getListName(version string) string {
	return fmt.Sprintf("%s-%s-%s-%s", c.Chain, c.Tool, c.Table, version)
}

func (c *Checksum) buildRule(version string) Rule {
	return Rule(Recent("--rcheck", c.getListName(version), AllBits(c.Tool.Family)))
}

func formatVersion(sum uint64) string { return fmt.Sprintf("%016x", sum) }

// Begin precedes the read of a full sync that will end at the version sum. It makes
// sure that the table has a known version, so that a flush after the read fails the write.
func (c *Checksum) Begin(ctx context.Context, sum uint64) error {
	c.version = formatVersion(sum)
	if c.Check() == nil {
		return nil
	}
	var script Script
	c.version = ""
	c.Update(&script, rand.Uint64())
	return c.Tool.Restore(ctx, &script)
}

// Update extends each commit of script to the table with a change of version, the last one to sum.
// It must be the last edit of script. If script is not applied, the Checksum must be discarded.
func (c *Checksum) Update(script *Script, sum uint64) {
	sections := slices.DeleteFunc(slices.Clone(script.sections), func(s *Section) bool { return s.table != c.Table || s.isEmpty() })
	if len(sections) == 0 && c.version != formatVersion(sum) {
		sections = append(sections, script.Table(c.Table))
	}
	for i, section := range sections {
		next := formatVersion(sum)
		if i < len(sections)-1 {
			next = formatVersion(rand.Uint64())
		}
		if c.version == "" {
			section.Write(c.Chain)
		} else {
			section.Delete(c.Chain, c.buildRule(c.version))
		}
		section.Append(c.Chain, c.buildRule(next))
		c.version = next
	}
}

// IsWritten reports whether Begin or Update has been called.
func (c *Checksum) IsWritten() bool { return c.version != "" }

// Check returns an error unless the kernel has the version of the latest Update. It starts no process.
func (c *Checksum) Check() error {
	_, err := os.Stat("/proc/thread-self/net/xt_recent/" + c.getListName(c.version))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s table %s was flushed or restored from an outdated snapshot: chain %s lacks version %s", c.Tool, c.Table, c.Chain, c.version)
	}
	return err
}

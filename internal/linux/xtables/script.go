//go:build linux

package xtables

import (
	"bytes"
	"fmt"
	"io"
	"strings"
)

// Script is the input of one Restore. The zero Script is empty.
type Script struct {
	sections       []*Section
	committedCount int // how many of them came before the latest Commit
}

// Section is a script's commands for one table.
type Section struct {
	table Table
	// Declarations go first, so that a rule may jump to a chain that is written later.
	chains, commands bytes.Buffer
}

// Table returns the section of a table. Tables commit in the order of their first use.
func (s *Script) Table(table Table) *Section {
	for _, section := range s.sections[s.committedCount:] {
		if section.table == table {
			return section
		}
	}
	section := &Section{table: table}
	s.sections = append(s.sections, section)
	return section
}

// Commit ends the sections so far. What follows takes effect after them, in the same process.
func (s *Script) Commit() { s.committedCount = len(s.sections) }

// Empty reports whether the script does nothing.
func (s *Script) Empty() bool {
	for _, section := range s.sections {
		if !section.isEmpty() {
			return false
		}
	}
	return true
}

// byteCount is the size of the script's commands.
func (s *Script) byteCount() (count int) {
	for _, section := range s.sections {
		count += section.chains.Len() + section.commands.Len()
	}
	return count
}

func (s *Script) reader() io.Reader {
	var parts []io.Reader
	for _, section := range s.sections {
		if !section.isEmpty() { // to name a table would create it
			parts = append(parts, strings.NewReader("*"+string(section.table)+"\n"),
				bytes.NewReader(section.chains.Bytes()), bytes.NewReader(section.commands.Bytes()), strings.NewReader("COMMIT\n"))
		}
	}
	return io.MultiReader(parts...)
}

func (s *Section) isEmpty() bool { return s.chains.Len()+s.commands.Len() == 0 }

// Write creates or empties a user-defined chain, and gives it the rules.
func (s *Section) Write(chain string, rules ...Rule) {
	fmt.Fprintf(&s.chains, ":%s - [0:0]\n", chain)
	for _, rule := range rules {
		s.Append(chain, rule)
	}
}

// Append adds a rule at the end of a chain.
func (s *Section) Append(chain string, rule Rule) {
	fmt.Fprintf(&s.commands, "-A %s %s\n", chain, rule)
}

// Insert adds a rule before the one at an index, counted from 0.
func (s *Section) Insert(chain string, index int, rule Rule) {
	fmt.Fprintf(&s.commands, "-I %s %d %s\n", chain, index+1, rule)
}

// Delete removes the first such rule, which must exist.
func (s *Section) Delete(chain string, rule Rule) {
	fmt.Fprintf(&s.commands, "-D %s %s\n", chain, rule)
}

// DeleteChain empties and removes a chain, if it exists. No jump to it may be left by then.
func (s *Section) DeleteChain(chain string) {
	s.Write(chain)
	fmt.Fprintf(&s.commands, "-X %s\n", chain)
}

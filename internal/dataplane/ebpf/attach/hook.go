//go:build linux

// Package attach attaches Sluice's BPF programs beside those of other software, and finds them again by name.
// It uses no BPF links, so an attachment outlives the process without a BPF file system.
package attach

import (
	"errors"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// commonPrefix begins the name of every program of Sluice, in every release.
const commonPrefix = "sluice_"

// Hook is an attach point for one of Sluice's programs.
type Hook interface {
	// List returns the programs that any Sluice process has attached.
	List() ([]ebpf.ProgramID, error)
	// Attach adds a program, or atomically replaces an earlier one.
	Attach(*ebpf.Program) error
	// Detach removes Sluice's programs, and no others.
	Detach() error
}

// multiHook is a tcx or cgroup hook, which holds a list of programs.
type multiHook struct {
	target     int
	attachType ebpf.AttachType
	flags      uint32
	anchor     link.Anchor // the position of a new program
	namePrefix string      // of Sluice's programs
}

// Cgroup returns a hook of an open cgroup.
func Cgroup(directory *os.File, attachType ebpf.AttachType) Hook {
	const allowMulti = 2
	return multiHook{target: int(directory.Fd()), attachType: attachType, flags: allowMulti, namePrefix: commonPrefix}
}

func (h multiHook) forEachProgram(visit func(ebpf.ProgramID, *ebpf.Program) error) error {
	found, err := link.QueryPrograms(link.QueryOptions{Target: h.target, Attach: h.attachType})
	if err != nil {
		return err
	}
	for _, attached := range found.Programs {
		program, err := ebpf.NewProgramFromID(attached.ID)
		if errors.Is(err, os.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		name, err := getName(attached.ID, program)
		if err == nil && strings.HasPrefix(name, h.namePrefix) {
			err = visit(attached.ID, program)
		}
		if err := errors.Join(err, program.Close()); err != nil {
			return err
		}
	}
	return nil
}

// programNames caches the names of Sluice's few programs by ID. Program.Info copies
// a program's code, which is too slow to repeat for every interface.
var programNames sync.Map

func getName(id ebpf.ProgramID, program *ebpf.Program) (string, error) {
	if name, found := programNames.Load(id); found {
		return name.(string), nil
	}
	info, err := program.Info()
	if err != nil {
		return "", err
	}
	if strings.HasPrefix(info.Name, commonPrefix) {
		programNames.Store(id, info.Name)
	}
	return info.Name, nil
}

func (h multiHook) List() (ids []ebpf.ProgramID, err error) {
	err = h.forEachProgram(func(id ebpf.ProgramID, _ *ebpf.Program) error {
		ids = append(ids, id)
		return nil
	})
	return ids, err
}

func (h multiHook) Attach(program *ebpf.Program) error {
	id, err := GetID(program)
	if err != nil {
		return err
	}
	attachAt := func(anchor link.Anchor) error {
		return link.RawAttachProgram(link.RawAttachProgramOptions{
			Target: h.target, Attach: h.attachType, Flags: h.flags, Program: program, Anchor: anchor,
		})
	}
	attached := false
	err = h.forEachProgram(func(earlierID ebpf.ProgramID, earlier *ebpf.Program) error {
		first := !attached
		switch attached = true; {
		case earlierID == id:
			return nil
		case first:
			return attachAt(link.ReplaceProgram(earlier))
		}
		return h.detachProgram(earlierID, earlier)
	})
	if err != nil || attached {
		return err
	}
	return attachAt(h.anchor)
}

func (h multiHook) Detach() error { return h.forEachProgram(h.detachProgram) }

func (h multiHook) detachProgram(_ ebpf.ProgramID, program *ebpf.Program) error {
	return link.RawDetachProgram(link.RawDetachProgramOptions{Target: h.target, Attach: h.attachType, Program: program})
}

// IsAttached reports whether the program with the given ID is attached to h.
func IsAttached(h Hook, id ebpf.ProgramID) (bool, error) {
	ids, err := h.List()
	return slices.Contains(ids, id), err
}

// GetID returns the kernel's ID of program.
func GetID(program *ebpf.Program) (ebpf.ProgramID, error) {
	info, err := program.Info()
	if err != nil {
		return 0, err
	}
	id, _ := info.ID()
	return id, nil
}

// OpenMap returns the map called name that Sluice's program on h uses, or nil.
func OpenMap(h Hook, name string) (*ebpf.Map, error) {
	programIDs, err := h.List()
	if len(programIDs) == 0 {
		return nil, err
	}
	program, err := ebpf.NewProgramFromID(programIDs[0])
	if err != nil {
		return nil, err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return nil, err
	}
	mapIDs, _ := info.MapIDs()
	for _, id := range mapIDs {
		m, err := ebpf.NewMapFromID(id)
		if err != nil {
			return nil, err
		}
		info, err := m.Info()
		if err == nil && info.Name == name {
			return m, nil
		}
		if err := errors.Join(err, m.Close()); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

// IsInaccessible reports whether err means that the kernel lacks a hook, or that this process may not query it.
func IsInaccessible(err error) bool {
	return errors.Is(err, os.ErrPermission) || errors.Is(err, ebpf.ErrNotSupported) || errors.Is(err, errors.ErrUnsupported)
}

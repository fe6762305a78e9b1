//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"
)

// readMemoryMiB sums a line of /proc/PID/status over a process and its living descendants.
func readMemoryMiB(pid int, line string) (total float64) {
	total = readFieldMiB(fmt.Sprintf("/proc/%d/status", pid), line)
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			id, _ := strconv.Atoi(child)
			// Until it runs its program, a child shares its parent's memory.
			if !sameProgram(pid, id) {
				total += readMemoryMiB(id, line)
			}
		}
	}
	return total
}

// readFieldMiB returns 0 if the file is missing, as for a process that has just ended.
func readFieldMiB(path, field string) float64 {
	text, _ := os.ReadFile(path)
	_, rest, found := strings.Cut(string(text), field+":")
	if !found {
		return 0
	}
	kilobytes, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	return kilobytes / 1024
}

// readKernelMemoryMiB covers the whole machine, so only a difference means anything.
func readKernelMemoryMiB() (total float64) {
	for _, field := range []string{"SUnreclaim", "VmallocUsed", "Percpu"} {
		total += readFieldMiB("/proc/meminfo", field)
	}
	return total
}

func sameProgram(a, b int) bool {
	first, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", a))
	second, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", b))
	return first == second
}

// memoryWatch samples, since the programs that a proxy runs take their peaks with them.
type memoryWatch struct{ stop func() (peakMiB float64) }

func watchMemory(pid int) memoryWatch {
	done, result := make(chan struct{}), make(chan float64)
	go func() {
		for peak := 0.0; ; {
			peak = max(peak, readMemoryMiB(pid, "VmHWM"))
			select {
			case <-done:
				result <- peak
				return
			case <-time.After(50 * time.Millisecond):
			}
		}
	}()
	return memoryWatch{sync.OnceValue(func() float64 { close(done); return <-result })}
}

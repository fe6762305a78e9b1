// Package ebpf tests what only the ebpf mode has, on the binary and with real packets.
package ebpf

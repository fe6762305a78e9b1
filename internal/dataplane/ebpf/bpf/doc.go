// Package bpf holds the BPF programs of the ebpf data plane, and the types
// of their maps. The source is in the directory c. After a change, run `make generate`.
package bpf

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -tags linux -output-stem objects -type addr -type endpoint -type hook_flag -type frontend_flag BPF c/sluice.c -- -mcpu=v3 -Wall -Werror -nostdinc -fno-strict-aliasing

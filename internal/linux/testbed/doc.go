// Package testbed builds throwaway Linux hosts for the demo, the tests and the benchmarks.
//
// A program first re-runs itself in a [Sandbox]. There it can make any number
// of testbeds, each a switch with dual-stack hosts:
//
//	switch           192.0.2.1        2001:db8::1
//	node N           192.0.2.(10+N)   2001:db8::(10+N)
//	  its gateway    10.244.N.1       fd00:244:N::1
//	  its pod P      10.244.N.(1+P)   fd00:244:N::(1+P)
//	outside host H   192.0.2.(100+H)  2001:db8::(100+H)
//
// A host is a thread with namespaces of its own, so building one starts no process.
package testbed

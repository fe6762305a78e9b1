// Package sandbox connects tests to the testbed: it puts them in a sandbox, builds
// the sluice binary for them, and decides when a missing facility is a skip.
package sandbox

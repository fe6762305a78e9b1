// Package scenario plays the text files in testdata against the sluice binary,
// with real packets, once for each data plane. README.md describes the files.
package scenario

// Package commands tests the commands and the kubectl plugin against a real API server.
package commands

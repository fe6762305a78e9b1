// Package sysctl sets the sysctls of conntrack and of the mode, and the process's OOM score.
// It writes only what differs, so a process without the right to write runs
// wherever the values already hold.
package sysctl

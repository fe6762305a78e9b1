// Package userspace tests what only userspace mode has: on Linux in a testbed, and as a Windows program under Wine.
package userspace

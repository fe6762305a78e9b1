//go:build !windows

package l4proxy

const underWine = false

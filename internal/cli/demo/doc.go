// Package demo shows the real agent in network namespaces or on loopback.
package demo

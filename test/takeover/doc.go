// Package takeover swaps a real kube-proxy for Sluice and back, while traffic flows.
package takeover

// Package apiserver runs a real etcd and kube-apiserver, found on PATH, on a testbed's switch.
package apiserver

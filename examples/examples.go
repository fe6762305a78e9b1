// Package examples holds example manifests, so that the demo runs without a checkout.
package examples

import "embed"

// Files holds the directory web: a Node, and a Service with three backends.
//
//go:embed web
var Files embed.FS

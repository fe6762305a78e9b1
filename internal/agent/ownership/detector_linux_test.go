package ownership

import "testing"

// The search comes before the first sync, and so is part of the start time.
func BenchmarkFindProxies(b *testing.B) {
	detector := &Detector{} // without ports, it connects to nothing
	for b.Loop() {
		detector.FindProxies(b.Context())
	}
}

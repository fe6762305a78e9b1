//go:build linux

package nfnetlink

import (
	"bytes"
	"math"
	"testing"
)

func FuzzReadingStaysInBounds(f *testing.F) {
	f.Add([]byte(Attrs{}.Text(1, "name").Nested(2, Attrs{}.Uint8(1, 6).Uint64(2, 7))))
	f.Add([]byte{0, 0, 0, 0, 0xff, 0xff, 1, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		var walk func(Attrs)
		walk = func(a Attrs) {
			size := 0
			for _, value := range a.All() {
				size += attrHeaderSize + len(value)
				_, _ = value.AsText(), value.AsUint()
				walk(value)
			}
			if size > len(a) {
				t.Errorf("%d bytes of attributes in %d", size, len(a))
			}
		}
		walk(data)
	})
}

func FuzzAttrsRoundTrip(f *testing.F) {
	f.Add([]byte("odd"), uint64(1)<<40)
	f.Add([]byte{}, uint64(0))
	f.Fuzz(func(t *testing.T, value []byte, number uint64) {
		value = value[:min(len(value), math.MaxUint16/2)]
		a := Attrs{}.Nested(1, Attrs{}.Bytes(2, value).Uint64(3, number)).Text(4, "last")
		if !bytes.Equal(a.Get(1).Get(2), value) || a.Get(1).Get(3).AsUint() != number || a.Get(4).AsText() != "last" || a.Get(2) != nil {
			t.Errorf("%x", a)
		}
	})
}

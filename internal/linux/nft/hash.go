//go:build linux

package nft

import (
	"encoding/binary"
	"math"
	"math/bits"
)

// hashSeed is fixed, since without one the kernel would draw its own.
const hashSeed = 1

// Hash is what Tuple.Hashed gives for the same bytes: Bob Jenkins's public-domain
// lookup3, scaled as the kernel does it. The length must be a positive multiple of 4.
func Hash(data []byte) uint32 {
	start := 0xdeadbeef + uint32(len(data)) + hashSeed
	v := [3]uint32{start, start, start}
	for ; len(data) > 12; data = data[12:] {
		for i := range v {
			v[i] += binary.NativeEndian.Uint32(data[4*i:])
		}
		for i, rotation := range [...]int{4, 6, 8, 16, 19, 4} {
			x, y, z := &v[i%3], &v[(i+1)%3], &v[(i+2)%3]
			*x = (*x - *z) ^ bits.RotateLeft32(*z, rotation)
			*z += *y
		}
	}
	for i := range len(data) / 4 {
		v[i] += binary.LittleEndian.Uint32(data[4*i:])
	}
	for i, rotation := range [...]int{14, 11, 25, 16, 4, 14, 24} {
		x, y := &v[(i+2)%3], v[(i+1)%3]
		*x = (*x ^ y) - bits.RotateLeft32(y, rotation)
	}
	return uint32(uint64(v[2]) * math.MaxUint32 >> 32)
}

package crc

// A CRC is the remainder of a polynomial division, so a part of a message can be replaced by anything with the same remainder.
// The loops in vector_amd64.s keep one row of 128 bytes. They multiply it by x^1024 modulo the polynomial, which moves it on by
// a row, and add the next row. The CRC of the last row is then that of the whole message.

import (
	"hash/crc32"
	"unsafe"

	"golang.org/x/sys/cpu"
)

const (
	rowBytes  = 128
	lineBytes = 64
	// minBytes is the length below which the CRC of the last row costs more than the loops save.
	minBytes = 4 * rowBytes
)

// useVectors says whether the vector loops run. Tests turn it off.
var useVectors = cpu.X86.HasAVX2 && cpu.X86.HasSSE42 && hasVPCLMULQDQ()

// factors move the first and second 8 bytes of each 16 on by a row. A factor in the low half of its operand, with its bits
// reversed as in the CRC, adds 33 to the exponent.
var factors = [2]uint64{powerOfX(8*rowBytes + 64 - 33), powerOfX(8*rowBytes - 33)}

// powerOfX returns x^n modulo the polynomial, with its 32 bits reversed.
func powerOfX(n int) uint64 {
	power := uint64(1) << 31
	for range n {
		power = power>>1 ^ power&1*crc32.Castagnoli
	}
	return power
}

// sumVectors returns the CRC of the first done bytes, which may be none.
func sumVectors(data []byte) (sum uint32, done int) {
	if !useVectors || len(data) < minBytes {
		return 0, 0
	}
	rows := len(data) / rowBytes
	return sumRows(&factors, &data[0], rows), rows * rowBytes
}

// copyVectors is like sumVectors, and also copies those bytes. Its stores bypass the cache, so they must fill whole cache lines.
func copyVectors(to, data []byte) (sum uint32, done int) {
	if !useVectors || len(data) < minBytes || len(to) < len(data) || uintptr(unsafe.Pointer(&to[0]))%lineBytes != 0 {
		return 0, 0
	}
	rows := len(data) / rowBytes
	return copyRows(&factors, &to[0], &data[0], rows), rows * rowBytes
}

// hasVPCLMULQDQ needs a CPU with AVX2. Package cpu reports this feature only together with AVX-512.
func hasVPCLMULQDQ() bool

//go:noescape
func sumRows(factors *[2]uint64, data *byte, rows int) uint32

//go:noescape
func copyRows(factors *[2]uint64, to, data *byte, rows int) uint32

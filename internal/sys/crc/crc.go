// Package crc computes the CRC-32C of blocks, which is much of the CPU time of a large read or write.
//
// hash/crc32 reads three places of a page in turn. That defeats the CPU's prefetcher, so it is slow on bytes that are not in the
// cache, such as those that a GPU has just delivered. Where the CPU has VPCLMULQDQ, this package reads in order instead, and can
// copy in the same pass. The package has no locks and no state.
package crc

import "hash/crc32"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Sum returns the CRC-32C of data.
func Sum(data []byte) uint32 {
	sum, done := sumVectors(data)
	return crc32.Update(sum, castagnoli, data[done:])
}

// Append appends data to a buffer that it does not overlap, and also returns the CRC-32C of the appended bytes. It reads each byte
// of data once, so the sum matches the copy even if data changes meanwhile. It is meant for a copy that this core will not read
// soon, because the copy may bypass the CPU's cache.
func Append(buffer, data []byte) ([]byte, uint32) {
	start := len(buffer)
	sum, done := copyVectors(buffer[start:cap(buffer)], data)
	buffer = append(buffer[:start+done], data[done:]...)
	if done == 0 {
		return buffer, Sum(buffer[start:])
	}
	return buffer, crc32.Update(sum, castagnoli, buffer[start+done:])
}

// AppendIsOnePass reports whether Append can copy and sum aligned blocks in one pass on this CPU.
func AppendIsOnePass() bool { return useVectors }

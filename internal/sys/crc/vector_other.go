//go:build !amd64

package crc

// Only amd64 has vector loops. These stand-ins do none of the work, which leaves all of it to hash/crc32.

var useVectors = false

func sumVectors([]byte) (sum uint32, done int) { return 0, 0 }

func copyVectors(_, _ []byte) (sum uint32, done int) { return 0, 0 }

package crc

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/sys/hostmem"
)

const block = 64 << 10

func randomMemory(t testing.TB, size int) []byte {
	memory, err := hostmem.Map(size)
	require.NoError(t, err)
	t.Cleanup(func() { hostmem.Unmap(memory) })
	_, err = rand.NewChaCha8([32]byte{}).Read(memory)
	require.NoError(t, err)
	return memory
}

func TestAgreesWithTheStandardLibrary(t *testing.T) {
	source, target := randomMemory(t, 2*block), randomMemory(t, 2*block)
	lengths := []int{block - 1, block, block + 1}
	for length := range 1200 {
		lengths = append(lengths, length)
	}
	defer func(old bool) { useVectors = old }(useVectors)
	for _, useVectors = range []bool{useVectors, false} {
		for _, length := range lengths {
			data := source[length%67:][:length]
			want := crc32.Checksum(data, castagnoli)
			require.Equal(t, want, Sum(data), "%d bytes", length)
			for _, kept := range []int{0, 1, 32, 64} {
				for _, room := range []int{length / 2, length, length + 200} {
					clear(target[kept:][:length+200])
					expected := slices.Concat(target[:kept], data)
					got, sum := Append(target[:kept:kept+room], data)
					require.Equal(t, want, sum, "%d bytes after %d", length, kept)
					require.True(t, bytes.Equal(expected, got), "%d bytes after %d", length, kept)
					require.Equal(t, make([]byte, 200), target[kept+min(room, length):][:200], "bytes beyond the copy")
				}
			}
		}
	}
}

// BenchmarkBlocks goes through memory that fits in a core's cache, and through memory that fits in no cache.
func BenchmarkBlocks(b *testing.B) {
	const cached, uncached = 256 << 10, 512 << 20
	memory := randomMemory(b, uncached)
	run := func(name string, size int, work func(block []byte)) {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(block)
			for at := 0; b.Loop(); at = (at + block) % size {
				work(memory[at:][:block])
			}
		})
	}
	standard, ours := func(data []byte) { crc32.Checksum(data, castagnoli) }, func(data []byte) { Sum(data) }
	run("cached/crc32", cached, standard)
	run("cached/Sum", cached, ours)
	run("uncached/crc32", uncached, standard)
	run("uncached/Sum", uncached, ours)
	data := randomMemory(b, block)
	run("copy/crc32", uncached, func(to []byte) { standard(append(to[:0], data...)) })
	run("copy/Append", uncached, func(to []byte) { Append(to[:0], data) })
}

// Package peers loads, at run time, the libraries that tests and benchmarks compare gpufs with. The product
// does not import it.
package peers

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// LibLZ4 is the reference implementation of LZ4.
type LibLZ4 struct {
	compress, compressHC, decompress uintptr
}

// LoadLibLZ4 loads the system's liblz4.
var LoadLibLZ4 = sync.OnceValues(func() (*LibLZ4, error) {
	l := new(LibLZ4)
	return l, load("liblz4.so.1", map[string]*uintptr{
		"LZ4_compress_default": &l.compress, "LZ4_compress_HC": &l.compressHC, "LZ4_decompress_safe": &l.decompress,
	})
})

func load(library string, symbols map[string]*uintptr) error {
	handle, err := purego.Dlopen(library, purego.RTLD_NOW)
	for name, address := range symbols {
		if err == nil {
			*address, err = purego.Dlsym(handle, name)
		}
	}
	if err != nil {
		return fmt.Errorf("loading %s: %w", library, err)
	}
	return nil
}

// transform calls a function of the form f(from, to, len(from), len(to), level) that returns an int.
func transform(function uintptr, to, from []byte, level int) int {
	size, _, _ := purego.SyscallN(function, uintptr(unsafe.Pointer(unsafe.SliceData(from))),
		uintptr(unsafe.Pointer(unsafe.SliceData(to))), uintptr(len(from)), uintptr(len(to)), uintptr(level))
	return int(int32(size))
}

// LZ4Bound is the longest that the LZ4 block of so many bytes can be.
func LZ4Bound(size int) int { return size + size/255 + 16 }

// Compress returns the start of room, which holds LZ4Bound bytes. Level 0 is the fast compressor, and others
// are those of the high-compression one.
func (l *LibLZ4) Compress(room, plain []byte, level int) []byte {
	if level == 0 {
		return room[:transform(l.compress, room, plain, 0)]
	}
	return room[:transform(l.compressHC, room, plain, level)]
}

// Decompress returns whether the block is valid and fills plain exactly.
func (l *LibLZ4) Decompress(plain, block []byte) bool {
	return transform(l.decompress, plain, block, 0) == len(plain)
}

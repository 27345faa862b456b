// Package hostmem allocates large buffers outside Go's heap. They are page-aligned and never move, so a GPU driver can
// pin them, and they do not count towards the garbage collector's heap goal.
//
// The caller owns each buffer, and must not use it after Unmap. The package has no locks and no state.
package hostmem

import (
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Map returns size bytes of zeroed memory. A page uses no RAM until it is first touched.
func Map(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("cannot reserve %d MiB of memory: %w", size>>20, err)
	}
	// This is only a hint, and a kernel without huge pages refuses it.
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
	return memory, nil
}

// Replace makes the start of a buffer from Map show the start of a file, and share its pages. Unmap still frees the whole buffer.
func Replace(memory []byte, file *os.File) error {
	_, err := unix.MmapPtr(int(file.Fd()), 0, unsafe.Pointer(&memory[0]), uintptr(len(memory)),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		return fmt.Errorf("cannot map %d MiB of shared memory: %w", len(memory)>>20, err)
	}
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
	return nil
}

// HugePageSize is the usual size of a huge page.
const HugePageSize = 2 << 20

// Populate backs memory with huge pages now, and leaves its contents as they are. Most systems give shared memory none by
// themselves. It is only a hint, and does nothing before Linux 6.1, or for pages that are pinned.
func Populate(memory []byte) {
	start := -int(uintptr(unsafe.Pointer(unsafe.SliceData(memory)))) & (HugePageSize - 1)
	for ; start+HugePageSize <= len(memory); start += HugePageSize {
		page := memory[start:][:HugePageSize]
		// The kernel does not collapse a range that is all holes.
		if unix.Madvise(page[:1], unix.MADV_POPULATE_WRITE) != nil {
			return
		}
		// A collapse waits for all cores and stops the process's page faults, even if it finds nothing to do.
		if !isResident(page) && unix.Madvise(page, unix.MADV_COLLAPSE) != nil {
			return
		}
	}
}

// isResident reports whether all of a huge page's range is in RAM.
func isResident(page []byte) bool {
	const smallestPage = 4096
	var states [HugePageSize / smallestPage]byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&page[0])), uintptr(len(page)), uintptr(unsafe.Pointer(&states)))
	return errno == 0 && !slices.ContainsFunc(states[:len(page)/os.Getpagesize()], func(state byte) bool { return state&1 == 0 })
}

// Unmap frees a buffer that Map returned. It panics if it is given any other slice.
func Unmap(memory []byte) {
	if err := unix.Munmap(memory); err != nil {
		panic(fmt.Sprintf("hostmem: not a mapping: %v", err))
	}
}

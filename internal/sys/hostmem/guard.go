package hostmem

import (
	"errors"
	"runtime/debug"
)

// ErrFault means that the kernel could not supply a page of a mapping.
var ErrFault = errors.New("a page of shared memory is not available")

// Guard calls a function that touches memory which another process shares. That process can punch holes in the memory, and
// if the kernel then cannot allocate a page, it sends SIGBUS. Guard turns that into ErrFault. It covers only the calling
// goroutine, and the function must hold no lock that it does not release with defer.
func Guard(touch func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		if _, isFault := cause.(interface{ Addr() uintptr }); isFault {
			err = ErrFault
		} else if cause != nil {
			panic(cause)
		}
	}()
	touch()
	return nil
}

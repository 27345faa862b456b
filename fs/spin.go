package fs

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A program that works through many files sends its next request a few microseconds after each reply. A reader that polls for
// that long saves the time that the kernel takes to wake it, which is most of a request's cost on an idle core.
//
// Polling is a waste if the program takes longer, and harmful if the program needs the reader's core. Both look the same from
// here, since no request comes in time. So the reader polls only while that mostly succeeds.

const (
	// maxSpin is a few times the cost of a sleep and a wake-up.
	maxSpin = 50 * time.Microsecond
	// maxInstantSpin is for several readers that poll while programs want their cores. It is about one sleep and wake-up.
	maxInstantSpin = 15 * time.Microsecond
	// A hit earns one credit, up to maxSpinCredit, and a miss costs missCost. So polling goes on while two of three spins hit.
	maxSpinCredit, missCost = 32, 2
	// Without credit, the reader lets some requests pass before it tries again. Their number doubles after each miss, up to
	// maxSpinPause. Polling that never succeeds then adds a fifth of a microsecond to a request.
	maxSpinPause = 256
)

type spinOutcome int

const (
	spinSkipped spinOutcome = iota
	spinHit
	spinMiss
)

// spinPolicy decides when a reader polls.
type spinPolicy struct {
	// allowed is false with a single core, where the program cannot run while the reader polls, and without a descriptor to poll.
	allowed bool
	credit  int
	// pause is the length of the last pause, and pauseLeft is what remains of it.
	pause, pauseLeft int
}

func (p *spinPolicy) shouldSpin() bool {
	if p.pauseLeft > 0 {
		p.pauseLeft--
		return false
	}
	return p.allowed
}

func (p *spinPolicy) record(outcome spinOutcome) {
	switch {
	case outcome == spinHit:
		p.credit = min(p.credit+1, maxSpinCredit)
		if p.credit == maxSpinCredit {
			p.pause = 0
		}
	case outcome == spinMiss && p.credit >= missCost:
		p.credit -= missCost
	case outcome == spinMiss:
		p.pause = min(max(2*p.pause, 1), maxSpinPause)
		p.credit, p.pauseLeft = 0, p.pause
	}
}

// cloneDevice returns another descriptor for a mount's requests, on which a read never sleeps. Polling with read(2) itself saves
// each request a system call. A reply must be written to the descriptor that gave its request. The result is -1 if the process
// cannot open the device, or the kernel cannot clone it.
func cloneDevice(original int) int {
	// FUSE_DEV_IOC_CLONE is _IOR(229, 0, uint32_t). The direction bits differ between architectures.
	const clone = unix.FS_IOC_GETFLAGS&directionMask | 4<<16 | 229<<8
	descriptor, err := unix.Open(device, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1
	}
	if unix.IoctlSetPointerInt(descriptor, clone, original) != nil {
		_ = unix.Close(descriptor)
		return -1
	}
	return descriptor
}

// spinForRequest tries to read a request from a clone for a limited time, and returns nil if it gets none. It ignores errors,
// since a lasting one also ends the read that follows. A request that it finds after the limit counts as a miss: the reader
// has lost its core meanwhile, so other work wants that core.
//
// It does not call sched_yield, which on a busy core would make the next request wait for a whole time slice.
func spinForRequest(clone int, buffer []byte, limit time.Duration) (m message, outcome spinOutcome) {
	if limit == 0 {
		return nil, spinSkipped
	}
	for start := time.Now(); ; {
		// The call cannot sleep, so Go's scheduler need not know of it.
		length, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(clone), uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)))
		if errno == 0 {
			m = buffer[:length]
		}
		if time.Since(start) > limit {
			return m, spinMiss
		}
		if m != nil {
			return m, spinHit
		}
	}
}

// isReadable reports whether a read would return at once.
func isReadable(descriptor int) bool {
	var noWait unix.Timespec
	poll := unix.PollFd{Fd: int32(descriptor), Events: unix.POLLIN}
	// The call cannot block, so Go's scheduler need not know of it.
	ready, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&poll)), 1, uintptr(unsafe.Pointer(&noWait)), 0, 0, 0)
	return errno == 0 && ready > 0
}

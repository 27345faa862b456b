package daemon

import "golang.org/x/sys/unix"

// growDescriptorTable makes room for many open segments in one step. Otherwise Linux doubles the table as it fills. In a
// process with several threads, each doubling waits for an RCU grace period (expand_fdtable in fs/file.c), and so stalls
// the first large read or write after a mount for milliseconds at a time. A failure costs only that speed.
func growDescriptorTable() {
	const wanted = 8192
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return
	}
	if highest, err := unix.FcntlInt(uintptr(unix.Stderr), unix.F_DUPFD_CLOEXEC, int(min(wanted, limit.Cur))-1); err == nil {
		_ = unix.Close(highest)
	}
}

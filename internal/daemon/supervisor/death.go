package supervisor

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/sys/threads"
)

// A daemon that has been killed may linger: a GPU driver can be slow to let it go, and a thread can be stuck in a FUSE
// notification until the next daemon serves (see package threads). Meanwhile wait(2) reports nothing, and the link stays open.
// So the supervisor also watches one idle thread of the daemon, which always ends at once.

// watchThread ends the child's link when its idle thread has ended.
func watchThread(c *child) {
	pid, thread := c.pid, c.thread
	// Go's poller waits for a descriptor only if it does not block. Both flags have the values of flags of open(2).
	const pidfdThread, pidfdNonblock = unix.O_EXCL, unix.O_NONBLOCK
	fd, err := unix.PidfdOpen(thread, pidfdThread|pidfdNonblock)
	go func() {
		isGone := func() bool { return errors.Is(unix.Tgkill(pid, thread, 0), unix.ESRCH) }
		if err == nil {
			pidfd := os.NewFile(uintptr(fd), "pidfd")
			if raw, err := pidfd.SyscallConn(); err == nil {
				_ = raw.Read(func(fd uintptr) bool { // After an error, the loop below takes over.
					ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
					return ready > 0
				})
			}
			_ = pidfd.Close()
		}
		// Before Linux 6.9 a thread has no pidfd, and this loop does all the waiting.
		for pause := time.Millisecond; !isGone(); pause = min(2*pause, time.Second) {
			time.Sleep(pause)
		}
		c.endLink()
	}()
}

// reap collects the children that have exited. As the first process of a container, the supervisor inherits others' too.
func (s *supervisor) reap() {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if err != nil || pid == 0 {
			return
		}
		if c := s.unreaped[pid]; c != nil {
			c.status = &status
			c.endLink()
			delete(s.unreaped, pid)
		}
	}
}

// bury returns once a child whose link has ended can neither write to the store nor take another request.
func (s *supervisor) bury(c *child) {
	c.sawOOMKill = countOOMKills(rootDirectory) > c.oomKillsAtStart
	// Within this time nearly every process is gone, and its status says how it ended.
	const patience = 300 * time.Millisecond
	for since := time.Now(); ; time.Sleep(2 * time.Millisecond) {
		s.reap()
		if c.status != nil {
			return
		}
		if time.Since(since) < patience {
			continue
		}
		if threads.AreHarmless(c.pid) {
			return
		}
		c.signal(unix.SIGKILL)
		time.Sleep(20 * time.Millisecond)
	}
}

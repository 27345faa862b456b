package control

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"
)

const (
	// answerTimeout is how long either end waits for something that the other can do at once.
	answerTimeout = 30 * time.Second
	// A client that is waiting checks at each stopCheckInterval whether the daemon is stopped. It gives up after
	// maxStoppedChecks in a row, so that a short pause, as under a tracer, does not fail a command.
	stopCheckInterval = 500 * time.Millisecond
	maxStoppedChecks  = 4
)

// NotRespondingError is the error for a daemon that is alive and does not answer.
type NotRespondingError struct {
	// PID is zero if the daemon is in a pid namespace that this process cannot see.
	PID int
	// Stopped is set if a signal or a debugger has stopped the daemon.
	Stopped bool
}

func (e *NotRespondingError) Error() string {
	switch {
	case e.Stopped:
		return fmt.Sprintf("the daemon (pid %d) does not answer, because it is stopped; resume it with kill -CONT %[1]d", e.PID)
	case e.PID == 0:
		return "the daemon, which is in another pid namespace, does not answer; check whether its container is paused"
	case errors.Is(syscall.Kill(e.PID, 0), syscall.ESRCH):
		return "the mount's next daemon is not serving yet; it may be rebuilding the index, or waiting for its bucket, so try again later"
	}
	return fmt.Sprintf("the daemon (pid %d) does not answer; if it stays so, end it with kill -9 %[1]d and mount again", e.PID)
}

// IsNotResponding reports whether err wraps a NotRespondingError.
func IsNotResponding(err error) bool { return errors.As(err, new(*NotRespondingError)) }

// daemonConn is a client's connection. The kernel accepts connections for a daemon that is stopped, so only a read can find
// out that it is. A read waits as long as the daemon runs, because a command may take hours.
type daemonConn struct {
	*net.UnixConn
	pid int
}

// dial connects to a socket whose process runs as root, as this user or as the owner. Any other process is an impostor.
func dial(socket string, owner int) (daemonConn, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return daemonConn{}, ErrNoDaemon
	}
	peer, err := peerOf(conn)
	if err != nil || !isRootOrSelf(peer) && int(peer.Uid) != owner {
		_ = conn.Close() // Nothing was written to it.
		return daemonConn{}, ErrNoDaemon
	}
	return daemonConn{conn, int(peer.Pid)}, nil
}

func (c daemonConn) Read(buffer []byte) (int, error) {
	for stoppedChecks := 0; stoppedChecks < maxStoppedChecks; {
		if err := c.SetReadDeadline(time.Now().Add(stopCheckInterval)); err != nil {
			return 0, err
		}
		n, err := c.UnixConn.Read(buffer)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
		if isStopped(c.pid) {
			stoppedChecks++
		} else {
			stoppedChecks = 0
		}
	}
	return 0, &NotRespondingError{PID: c.pid, Stopped: true}
}

func (c daemonConn) Write(data []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(answerTimeout)); err != nil {
		return 0, err
	}
	return c.UnixConn.Write(data)
}

// isStopped reports whether a signal or a tracer has stopped a process. It returns false if /proc does not tell.
func isStopped(pid int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The state follows the program's name, which is in parentheses and may contain any character.
	afterName := stat[bytes.LastIndexByte(stat, ')')+1:]
	return bytes.HasPrefix(afterName, []byte(" T")) || bytes.HasPrefix(afterName, []byte(" t"))
}

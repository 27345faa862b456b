package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
)

// After a restart the supervisor executes the new binary, so that nothing of the old release keeps running. Its pid and its
// children stay. Only then does it tell the old daemon the outcome, so the restart is over when its command returns.
//
// For a few milliseconds the supervisor cannot handle a stop signal, and dies of it. Blocking or ignoring the signal across the exec
// does not help, because Go's runtime undoes both before any code of ours runs. So the daemon is told when that time begins and
// ends, and takes the supervisor's death within it for the signal.

// memoVariable holds the number of the descriptor from which the new binary reads the memo.
const memoVariable = "GPUFS_SUPERVISOR_MEMO"

// memo is what a supervisor passes to the binary that replaces it. The files and the links are numbers of descriptors.
// OldLink is -1 if the old daemon has died.
type memo struct {
	Config   Config          `json:"config"`
	State    json.RawMessage `json:"state"`
	Restarts api.Restarts    `json:"restarts"`
	PID      int             `json:"pid"`
	Thread   int             `json:"thread"`
	Files    map[string]int  `json:"files"`
	Link     int             `json:"link"`
	OldLink  int             `json:"old_link"`
	Binary   int             `json:"binary"`
}

// beginReexec stops the goroutine that reads the daemon's link, so that no message is lost. Its last event calls reexec.
func (s *supervisor) beginReexec(r *restartInProgress) {
	s.awaitsReexec = r
	_ = s.daemon.conn.SetReadDeadline(time.Now()) // It fails only if the link is closed, which ends that goroutine too.
}

// reexec returns only if the supervisor stays as it is. That is harmless, since it can supervise any release.
func (s *supervisor) reexec() {
	r := s.awaitsReexec
	s.awaitsReexec = nil
	s.daemon.tell(message{Kind: reexecuting})
	signal.Stop(s.stopSignals)
	if s.restart == nil && s.daemon.status == nil && s.daemon.farewell == nil && s.stopSignal == 0 && len(s.stopSignals) == 0 {
		_ = s.exec(r.old.conn)
	}
	signal.Notify(s.stopSignals, stopSignals...)
	s.daemon.tell(message{Kind: resumed})
	r.conclude(nil)
	_ = s.daemon.conn.SetReadDeadline(time.Time{})
	s.listenTo(s.daemon)
}

func (s *supervisor) exec(oldLink *net.UnixConn) error {
	var failures []error
	var duplicates []int
	defer func() {
		for _, fd := range duplicates {
			_ = unix.Close(fd)
		}
	}()
	// A duplicate stays open across exec.
	pass := func(file syscall.Conn) (duplicate int) {
		duplicate, err := unix.Dup(descriptorOf(file))
		duplicates, failures = append(duplicates, duplicate), append(failures, err)
		return duplicate
	}
	m := memo{
		Config: s.Config, State: s.state, Restarts: s.restarts, PID: s.daemon.pid, Thread: s.daemon.thread,
		Files: map[string]int{}, Link: pass(s.daemon.conn), OldLink: -1, Binary: pass(s.binary),
	}
	if descriptorOf(oldLink) >= 0 {
		m.OldLink = pass(oldLink)
	}
	for name, file := range s.files {
		m.Files[name] = pass(file)
	}
	fd, err := unix.MemfdCreate("gpufs-memo", 0)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "memo")
	defer func() { _ = file.Close() }()
	if err := errors.Join(append(failures, json.NewEncoder(file).Encode(m))...); err != nil {
		return err
	}
	return syscall.Exec(pathOfDescriptor(m.Binary), s.arguments(RoleSupervisor), append(os.Environ(), fmt.Sprint(memoVariable, "=", fd)))
}

// Resume goes on supervising in the binary that a supervisor has replaced itself with. It returns as Run does.
func Resume(hooks Hooks) error {
	fd, err := strconv.Atoi(os.Getenv(memoVariable))
	if err != nil {
		return errNotForUsers
	}
	nameProcess()
	s, err := newSupervisor(Config{}, hooks)
	if err != nil {
		return err
	}
	var m memo
	file := os.NewFile(uintptr(fd), "memo")
	err = json.NewDecoder(io.NewSectionReader(file, 0, math.MaxInt64)).Decode(&m)
	if err := errors.Join(err, file.Close(), os.Unsetenv(memoVariable)); err != nil {
		return err
	}
	s.daemon = &child{pid: m.PID, thread: m.Thread, servingSince: time.Now(), oomKillsAtStart: countOOMKills(rootDirectory)}
	s.daemon.conn, err = connOf(os.NewFile(uintptr(m.Link), "link"))
	if err != nil {
		return err
	}
	s.daemon.tell(message{Kind: resumed})
	_ = unix.Close(m.Binary) // newSupervisor has opened it again.
	s.Config, s.state, s.restarts, s.hasServed = m.Config, m.State, m.Restarts, true
	for name, fd := range m.Files {
		s.files[name], err = unpolledFile(fd, name)
		if err != nil {
			return err
		}
	}
	s.unreaped[m.PID] = s.daemon
	s.listenTo(s.daemon)
	watchThread(s.daemon)
	s.reap()
	if m.OldLink >= 0 {
		if old, err := connOf(os.NewFile(uintptr(m.OldLink), "link")); err == nil {
			_ = send(old, message{Kind: outcome}) // The old daemon may have been killed.
			_ = old.Close()
		}
	}
	return s.run()
}

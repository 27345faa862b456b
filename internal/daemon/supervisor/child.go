package supervisor

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// child is a daemon, as its supervisor knows it.
type child struct {
	pid int
	// conn is the supervisor's end of the link. earlyOutput has what the daemon wrote to standard error before it attached.
	conn        *net.UnixConn
	earlyOutput *os.File
	// thread is the one that the daemon has named in watch.
	thread int
	// servingSince is zero until the daemon serves.
	servingSince time.Time
	// farewell is the daemon's exiting message, if it has sent one.
	farewell *message
	// status is nil until the process has been reaped.
	status *unix.WaitStatus
	// hasEnded is set once the link has been read to its end.
	hasEnded bool
	// oomKillsAtStart is the OOM killer's count from before the daemon ran. sawOOMKill is set if that had risen at its death.
	oomKillsAtStart uint64
	sawOOMKill      bool
}

// event is a message from a child or, if message is nil, the end of its link.
type event struct {
	from    *child
	message *message
}

// spawn starts a daemon from an open binary, and briefs it.
func (s *supervisor) spawn(binary *os.File, briefing Briefing, state []byte) (*child, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(pair[1]) }()
	c := &child{oomKillsAtStart: countOOMKills(rootDirectory)}
	c.conn, err = connOf(os.NewFile(uintptr(pair[0]), "link"))
	if err != nil {
		return nil, err
	}
	early, err := unix.MemfdCreate("gpufs-early-output", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, errors.Join(err, c.conn.Close())
	}
	c.earlyOutput = os.NewFile(uintptr(early), "early output")

	briefing.Version, briefing.Program = linkVersion, s.Program
	if err = send(c.conn, message{Kind: start, Start: &briefing, State: state, files: s.files}); err == nil {
		descriptors := []uintptr{
			0, 1, uintptr(early),
			linkDescriptor: uintptr(pair[1]), binaryDescriptor: uintptr(descriptorOf(binary)), stderrDescriptor: 2,
		}
		c.pid, err = syscall.ForkExec(pathOfDescriptor(binaryDescriptor), s.arguments(RoleDaemon), &syscall.ProcAttr{Env: os.Environ(), Files: descriptors})
	}
	if err != nil {
		c.close()
		return nil, err
	}
	s.unreaped[c.pid] = c
	s.listenTo(c)
	return c, nil
}

func pathOfDescriptor(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }

// listenTo turns a child's messages into events.
func (s *supervisor) listenTo(c *child) {
	go func() {
		for {
			m, err := receive(c.conn)
			if err != nil {
				s.events <- event{from: c}
				return
			}
			s.events <- event{c, &m}
		}
	}()
}

// tell sends a message. If the child has died, an event says so.
func (c *child) tell(m message) { _ = send(c.conn, m) }

// signal is safe, because the pid of a child stays in use until it is reaped.
func (c *child) signal(signal syscall.Signal) {
	if c.status == nil {
		_ = unix.Kill(c.pid, signal)
	}
}

// endLink makes the link end after the messages that have been sent, even if the child's end is still open.
func (c *child) endLink() { _ = c.conn.CloseRead() } // It fails only if the link is closed already.

func (c *child) close() {
	_ = c.conn.Close()
	if c.earlyOutput != nil {
		_ = c.earlyOutput.Close()
	}
}

// wasKilled reports whether the daemon got SIGKILL. A daemon that lingers is assumed to, since Linux does not tell yet.
func (c *child) wasKilled() bool {
	return c.farewell == nil && (c.status == nil || c.status.Signaled() && c.status.Signal() == unix.SIGKILL)
}

// wasKilledOnPurpose is false for a victim of the OOM killer, which has failed by itself.
func (c *child) wasKilledOnPurpose() bool { return c.wasKilled() && !c.sawOOMKill }

// fate says what has ended a daemon.
func (c *child) fate() string {
	if c.farewell != nil && c.farewell.Error != "" {
		return string(c.farewell.Error)
	}
	fate := "it was killed, or has crashed"
	switch {
	case c.wasKilled() && c.sawOOMKill:
		fate = "it was killed when memory ran out; lower memory=, or allow the mount more"
	case c.status == nil:
	case c.status.Signaled():
		fate = "it was ended by " + unix.SignalName(c.status.Signal())
	default:
		fate = fmt.Sprintf("it exited with status %d", c.status.ExitStatus())
	}
	if c.earlyOutput == nil {
		return fate
	}
	output := make([]byte, 512)
	length, _ := c.earlyOutput.ReadAt(output, 0) // The error is io.EOF for a short output.
	line, _, _ := bytes.Cut(bytes.TrimSpace(output[:length]), []byte("\n"))
	switch {
	case bytes.Contains(line, []byte("unknown flag: --"+RoleFlag)):
		return "it is too old to take over a mount"
	case len(line) > 0:
		return fmt.Sprintf("%s (%s)", bytes.TrimPrefix(line, []byte("gpufs: ")), fate)
	}
	return fate
}

package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
)

// linkVersion changes only if the two ends could no longer understand each other. A daemon refuses any other version.
const linkVersion = 1

const (
	maxMessageBytes = 64 << 10
	// maxFiles is the most descriptors that Linux passes in one message.
	maxFiles = 253
)

type kind string

// The messages of a supervisor.
const (
	start    kind = "start"
	handOver kind = "hand-over"
	proceed  kind = "proceed"
	// outcome ends a restart. Its error is empty if a new daemon is serving as requested.
	outcome kind = "outcome"
	// From reexecuting until resumed, a stop signal kills the supervisor (reexec.go).
	reexecuting kind = "reexecuting"
	resumed     kind = "resumed"
)

// The messages of a daemon.
const (
	// watch names the thread whose end shows that the daemon has been killed.
	watch kind = "watch"
	// keep adds or replaces files, and drop closes them.
	keep     kind = "keep"
	drop     kind = "drop"
	prepared kind = "prepared"
	// serving has the state for the daemon's successor.
	serving kind = "serving"
	// restart has the state for the new daemon.
	restart kind = "restart"
	// cancel withdraws restart. It is ignored once the new daemon is prepared.
	cancel kind = "cancel"
	// released answers hand-over. With an error, the daemon goes on serving instead.
	released kind = "released"
	// stopping says that the mount is ending. If the daemon then dies, the next one only has to finish that.
	stopping kind = "stopping"
	// exiting says that the daemon ends of its own accord.
	exiting kind = "exiting"
)

// message is one packet on a link, in JSON.
type message struct {
	Kind kind `json:"kind"`
	// Names has the name of each descriptor that comes with the packet. In drop, no descriptors come.
	Names  []string         `json:"names,omitempty"`
	State  json.RawMessage  `json:"state,omitempty"`
	Error  api.Text         `json:"error,omitempty"`
	Cause  api.RestartCause `json:"cause,omitempty"`
	Thread int              `json:"thread,omitempty"`
	Start  *Briefing        `json:"start,omitempty"`

	files Files
}

// Briefing is what a supervisor tells a daemon that it has started.
type Briefing struct {
	Version int `json:"version"`
	// Program is the path that a restart runs.
	Program api.Text `json:"program"`
	// Standby is set if another daemon is still serving. This one must wait in Link.Prepared.
	Standby bool `json:"standby,omitempty"`
	// Cause is empty for the first daemon of a mount. Reason says for the daemon log what became of the last one.
	Cause  api.RestartCause `json:"cause,omitempty"`
	Reason api.Text         `json:"reason,omitempty"`
	// Restarts includes this daemon's start.
	Restarts api.Restarts `json:"restarts,omitempty"`
}

// Files are open descriptors by name.
type Files map[string]*os.File

// Close closes all the files. Errors are ignored, since nothing is written through these descriptors.
func (f Files) Close() {
	for name, file := range f {
		_ = file.Close()
		delete(f, name)
	}
}

// descriptorOf is File.Fd without its side effect, which would make a shared socket blocking in every process.
func descriptorOf(file syscall.Conn) (fd int) {
	fd = -1
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(descriptor uintptr) { fd = int(descriptor) }) // A closed file leaves -1, which the kernel refuses.
	}
	return fd
}

// unpolledFile takes a descriptor over. os.NewFile would give a non-blocking one to Go's poller, and each FUSE request would
// then wake this process. So the file is made around another descriptor, which is replaced afterwards.
func unpolledFile(fd int, name string) (*os.File, error) {
	defer func() { _ = unix.Close(fd) }()
	placeholder, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(placeholder), name)
	if err := unix.Dup3(fd, placeholder, unix.O_CLOEXEC); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// connOf takes the file over.
func connOf(file *os.File) (*net.UnixConn, error) {
	conn, err := net.FileConn(file)
	if err := errors.Join(err, file.Close()); err != nil {
		return nil, err
	}
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(errors.New("the descriptor is no Unix socket"), conn.Close())
	}
	return unixConn, nil
}

func send(conn *net.UnixConn, m message) error {
	var rights []byte
	if len(m.files) > 0 {
		m.Names = slices.Sorted(maps.Keys(m.files))
		descriptors := make([]int, len(m.Names))
		for i, name := range m.Names {
			descriptors[i] = descriptorOf(m.files[name])
		}
		rights = unix.UnixRights(descriptors...)
	}
	packet, err := json.Marshal(m)
	if err != nil {
		return err
	}
	if len(packet) > maxMessageBytes {
		return fmt.Errorf("the mount's options take over %d KiB; use fewer", maxMessageBytes>>10)
	}
	_, _, err = conn.WriteMsgUnix(packet, rights, nil)
	return err
}

// receive returns an error at the end of the link.
func receive(conn *net.UnixConn) (message, error) {
	packet, control := make([]byte, maxMessageBytes), make([]byte, unix.CmsgSpace(4*maxFiles))
	length, controlLength, _, _, err := conn.ReadMsgUnix(packet, control)
	if errors.Is(err, unix.ECONNRESET) {
		// The other end has closed without reading everything. Linux reports that once, ahead of the packets that it sent.
		length, controlLength, _, _, err = conn.ReadMsgUnix(packet, control)
	}
	if err != nil {
		return message{}, err
	}
	if length == 0 {
		return message{}, io.EOF
	}
	var descriptors []int
	if headers, _ := unix.ParseSocketControlMessage(control[:controlLength]); len(headers) > 0 {
		descriptors, _ = unix.ParseUnixRights(&headers[0]) // decode notices that descriptors are missing.
	}
	m, err := decode(packet[:length], len(descriptors))
	m.files = Files{}
	for i, fd := range descriptors {
		if err != nil {
			_ = unix.Close(fd)
			continue
		}
		m.files[m.Names[i]], err = unpolledFile(fd, m.Names[i])
	}
	return m, err
}

func decode(packet []byte, descriptors int) (m message, err error) {
	if err := json.Unmarshal(packet, &m); err != nil {
		return m, err
	}
	if len(m.Names) != descriptors && (m.Kind != drop || descriptors > 0) {
		return m, fmt.Errorf("%d of %d descriptors have arrived; raise the limit on open files", descriptors, len(m.Names))
	}
	return m, nil
}

package fs

import (
	"bytes"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// These are the opcodes that this package tells apart (include/uapi/linux/fuse.h). go-fuse does not export them.
const (
	opLookup      = 1
	opForget      = 2
	opGetAttr     = 3
	opSetAttr     = 4
	opReadlink    = 5
	opSymlink     = 6
	opMknod       = 8
	opMkdir       = 9
	opUnlink      = 10
	opRmdir       = 11
	opOpen        = 14
	opRead        = 15
	opWrite       = 16
	opRelease     = 18
	opGetXAttr    = 22
	opListXAttr   = 23
	opFlush       = 25
	opInit        = 26
	opReadDir     = 28
	opReleaseDir  = 29
	opCreate      = 35
	opInterrupt   = 36
	opIoctl       = 39
	opBatchForget = 42
	opReadDirPlus = 44
	opStatx       = 52
)

// message is a request as the kernel has sent it. It starts at an address that is a multiple of eight.
type message []byte

// requestStruct is a struct that a message can start with. Each has the header first.
type requestStruct interface {
	fuse.InHeader | fuse.ForgetIn | fuse.GetAttrIn | fuse.SetAttrIn | fuse.GetXAttrIn | fuse.CreateIn | fuse.OpenIn | fuse.ReadIn |
		fuse.WriteIn | fuse.IoctlIn | fuse.FlushIn | fuse.ReleaseIn | fuse.InterruptIn
}

// split returns the struct at the start of a message, in place, and the bytes after it. The struct is nil if the message is
// too short.
func split[T requestStruct](m message) (start *T, rest []byte) {
	size := unsafe.Sizeof(*start)
	if uintptr(len(m)) < size {
		return nil, nil
	}
	return (*T)(unsafe.Pointer(&m[0])), m[size:]
}

// header returns zeros if the message is too short.
func (m message) header() fuse.InHeader {
	if header, _ := split[fuse.InHeader](m); header != nil {
		return *header
	}
	return fuse.InHeader{}
}

// nameIn returns a copy of the bytes before the first zero.
func nameIn(rest []byte) string {
	name, _, _ := bytes.Cut(rest, []byte{0})
	return string(name)
}

// wantedBytes returns how much data the request asks for.
func (m message) wantedBytes() int {
	switch m.header().Opcode {
	case opRead, opReadDir, opReadDirPlus:
		if in, _ := split[fuse.ReadIn](m); in != nil {
			return int(in.Size)
		}
	case opGetXAttr, opListXAttr:
		if in, _ := split[fuse.GetXAttrIn](m); in != nil {
			return int(in.Size)
		}
	case opIoctl:
		if in, _ := split[fuse.IoctlIn](m); in != nil {
			return int(in.OutSize)
		}
	case opReadlink:
		return unix.PathMax
	}
	return 0
}

// commonRequests has the length of the fixed part of each request that programs send for every file. The kernel sends GETXATTR
// before a chown, and Python sends IOCTL to ask whether a file is a terminal.
var commonRequests = [...]uintptr{
	opLookup: unsafe.Sizeof(fuse.InHeader{}), opForget: unsafe.Sizeof(fuse.ForgetIn{}), opGetAttr: unsafe.Sizeof(fuse.GetAttrIn{}),
	opSetAttr: unsafe.Sizeof(fuse.SetAttrIn{}), opGetXAttr: unsafe.Sizeof(fuse.GetXAttrIn{}), opCreate: unsafe.Sizeof(fuse.CreateIn{}),
	opUnlink: unsafe.Sizeof(fuse.InHeader{}), opOpen: unsafe.Sizeof(fuse.OpenIn{}), opRead: unsafe.Sizeof(fuse.ReadIn{}),
	opWrite: unsafe.Sizeof(fuse.WriteIn{}), opIoctl: unsafe.Sizeof(fuse.IoctlIn{}), opFlush: unsafe.Sizeof(fuse.FlushIn{}),
	opRelease: unsafe.Sizeof(fuse.ReleaseIn{}),
}

// A made-up file is opened and polled after mounting, and go-fuse must answer for that file itself. The kernel then learns that there
// is no POLL, which Go's runtime could otherwise wait for forever in a process that uses its own mount.
const (
	goFUSEFileName = ".go-fuse-epoll-hack\x00"
	goFUSEFileNode = ^uint64(0)
)

// isCommon reports whether the message is one of commonRequests, complete and without an extension.
func (m message) isCommon() bool {
	header := m.header()
	if header.Opcode >= uint32(len(commonRequests)) || header.TotalExtlen != 0 || header.NodeId == goFUSEFileNode {
		return false
	}
	fixed := commonRequests[header.Opcode]
	if fixed == 0 || uintptr(len(m)) < fixed {
		return false
	}
	return header.NodeId != fuse.FUSE_ROOT_ID || !bytes.HasPrefix(m[fixed:], []byte(goFUSEFileName))
}

// smallRequestSize is the most data in a request that is cheap beside a wake-up. Streams send larger ones.
const smallRequestSize = 64 << 10

// requestKind is what the request loop needs to know of a request.
type requestKind struct {
	unique uint64
	// thread is the sender. It is 0 for the kernel's own requests, and for threads outside the daemon's PID namespace.
	thread uint32
	// unawaited is set if the sender has gone on without a reply, so that its next request may follow at once.
	unawaited bool
	// unlimited is set if the kernel puts no limit on the number of such requests.
	unlimited bool
	// small is set unless the request reads or writes more than smallRequestSize.
	small bool
	// slowReply is set if the kernel may have much to do while the reply is written.
	slowReply bool
	// brief is set if the request nearly always ends within microseconds, or after a few small reads from the disk.
	brief bool
	// instant is set if the handler answers from the request alone, and so can never block.
	instant bool
	// mayRunAhead is set if the kernel may send the request without making the sender wait.
	mayRunAhead bool
}

func (m message) kind() requestKind {
	header := m.header()
	kind := requestKind{unique: header.Unique, thread: header.Pid, small: len(m) <= smallRequestSize}
	switch header.Opcode {
	case opRead:
		kind.small = m.wantedBytes() <= smallRequestSize
		kind.slowReply, kind.brief, kind.mayRunAhead = !kind.small, kind.small && kind.thread != 0, true
	case opForget, opBatchForget:
		kind.unawaited, kind.unlimited = true, true
	case opRelease, opReleaseDir:
		// The reply may end the last use of a deleted file. The kernel then frees its cached pages, which takes seconds for a large one.
		kind.unawaited, kind.slowReply = true, true
	case opLookup, opGetAttr, opStatx, opSetAttr, opGetXAttr, opOpen, opCreate, opMknod, opMkdir, opSymlink, opWrite, opFlush,
		opUnlink, opRmdir, opReadDir, opReadDirPlus:
		kind.brief = kind.small && kind.thread != 0
	case opIoctl:
		in, _ := split[fuse.IoctlIn](m)
		kind.instant = in != nil && in.Cmd == unix.TCGETS
	}
	return kind
}

package control

import (
	"crypto/subtle"
	"errors"
	"net"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control/inquiry"
)

// Root and the daemon's user are the mount's administrators. On a mount with allow_other, other users may run the few commands
// whose api.Command.Users says so. They learn nothing of the daemon but what statusForUser and errorForUser pass on, and the
// limits below keep them from using up its memory or descriptors, or from delaying its exit.

const (
	maxConnectionsOfUser  = 8
	maxConnectionsOfUsers = 128
	// userWriteTimeout replaces answerTimeout for a reply that the daemon waits for.
	userWriteTimeout = 5 * time.Second
)

// Caller is the user who sent a command, with the credentials that the client had when it connected.
type Caller struct {
	UID uint32
	// Groups has the primary group, and then the supplementary ones.
	Groups []uint32
	// Admin is set for root and for the daemon's user. For any other caller, a handler must touch and report only what is that
	// user's own.
	Admin bool
}

// InGroup reports whether the caller is a member of a group.
func (c Caller) InGroup(gid uint32) bool { return slices.Contains(c.Groups, gid) }

func callerOf(conn *net.UnixConn, peer *unix.Ucred) (Caller, error) {
	caller := Caller{UID: peer.Uid, Groups: []uint32{peer.Gid}, Admin: isRootOrSelf(peer)}
	raw, err := conn.SyscallConn()
	if err != nil {
		return caller, err
	}
	var groups []uint32
	controlErr := raw.Control(func(fd uintptr) { groups, err = peerGroups(fd) })
	if caller.Admin {
		// No check depends on an administrator's groups.
		err = nil
	}
	caller.Groups = append(caller.Groups, groups...)
	return caller, errors.Join(controlErr, err)
}

// peerGroups reads SO_PEERGROUPS, for which package unix has no function. If the buffer is too small, the kernel says what it needs.
func peerGroups(socket uintptr) ([]uint32, error) {
	const bytesPerGroup = 4
	for size := uint32(16 * bytesPerGroup); ; {
		groups := make([]uint32, size/bytesPerGroup)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, socket, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno == 0 {
			return groups[:size/bytesPerGroup], nil
		}
		if errno != unix.ERANGE {
			return nil, errno
		}
	}
}

// Proof returns what shows the daemon that this user may read a regular file or a directory. It is empty for an administrator, who
// needs none. An inode number alone shows nothing, since anybody can guess it.
func (d *Daemon) Proof(path string) (string, error) {
	if !d.Limited {
		return "", nil
	}
	return inquiry.Proof(path, d.socket)
}

// CheckProof returns an error unless the caller is an administrator, or has sent the result of Daemon.Proof for an inode. The error
// does not depend on whether the inode exists.
func (c *Call) CheckProof(ino uint64, proof string) error {
	if c.Caller.Admin || subtle.ConstantTimeCompare([]byte(proof), []byte(inquiry.ProofFor(c.socket, ino))) == 1 {
		return nil
	}
	return api.Errorf(api.CodeWrongUser, "the request does not prove that you may read inode %d; if the file has just been replaced, try again", ino)
}

// userConnections counts the open connections of users who are not administrators.
type userConnections struct {
	mu     sync.Mutex // guards the counts, and is a leaf
	byUser map[uint32]int
	total  int
}

// add counts a connection, which the caller must then remove, or refuses it.
func (u *userConnections) add(uid uint32) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case u.byUser[uid] >= maxConnectionsOfUser:
		return api.Errorf(api.CodeBusy, "you have %d commands running on this mount; wait for one of them to end", maxConnectionsOfUser)
	case u.total >= maxConnectionsOfUsers:
		return api.Errorf(api.CodeBusy, "the daemon is busy with the commands of other users; try again later")
	case u.byUser == nil:
		u.byUser = map[uint32]int{}
	}
	u.byUser[uid]++
	u.total++
	return nil
}

func (u *userConnections) remove(uid uint32) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.total--
	u.byUser[uid]--
	if u.byUser[uid] == 0 {
		delete(u.byUser, uid)
	}
}

var errNeedsSelfService = api.Errorf(api.CodeWrongUser, "that mount belongs to another user, who has not allowed this; "+
	"run it as the owner or as root, or ask them to run gpufs restart MOUNTPOINT -o self_service")

// CheckSelfService returns the error with which the daemon would refuse this user a command that needs self-service, or nil.
func (d *Daemon) CheckSelfService() error {
	if d.Limited && !d.Status.SelfService {
		return errNeedsSelfService
	}
	return nil
}

// routeUser is route for a caller who is not an administrator. Any ticket will do, since no such command covers the whole volume.
func (s *Server) routeUser(request api.Request, granted access) (boundHandler, error) {
	h := s.handlers[request.Command]
	switch {
	case h.users == api.Administrators:
		return nil, errWrongUser
	case h.users == api.WithSelfService && !s.SelfService:
		return nil, errNeedsSelfService
	case granted == noAccess:
		return nil, ticketNeeded(s.State())
	}
	return h.bind(request)
}

// statusForUser keeps what the mount table shows to everybody.
func statusForUser(s api.Status) api.Status {
	return api.Status{
		State: s.State, Mountpoint: s.Mountpoint, Device: s.Device,
		ReadOnly: s.ReadOnly, MountedReadOnly: s.MountedReadOnly, SelfService: s.SelfService,
	}
}

// errorForUser passes on only an *api.Error, which a handler has written for its client. Any other error may name the store, or
// the files of other users.
func (s *Server) errorForUser(caller Caller, err error) error {
	if coded, ok := errors.AsType[*api.Error](err); ok {
		return coded
	}
	s.OnHiddenError(caller, err)
	return api.Errorf(api.CodeFailed, "the command failed in the daemon; ask the administrator, who finds the cause in the daemon log")
}

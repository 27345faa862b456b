package control

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"iter"
	"maps"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/errorlines"
)

// progressInterval is the min time between two progress replies.
const progressInterval = 50 * time.Millisecond

// Server is the daemon's end of the protocol. It serves the clients that can see the mount, for as long
// as the process lives. Set its fields and register its handlers before the first Listen.
type Server struct {
	// Describe returns the status that is sent with the last reply of each command. It must not wait for the store.
	Describe func() (api.Status, error)
	// OutsideOptions, unless it is nil, returns the mount options that a client in another mount namespace may see.
	OutsideOptions func() []string
	// State returns the daemon's state, which is told even to a client that is refused.
	State func() api.State
	// AllowOther and SelfService are the mount options that admit users who are not administrators (users.go).
	AllowOther, SelfService bool
	// OnHiddenError is told of an error that such a user was not shown.
	OnHiddenError func(Caller, error)

	handlers map[string]handler
	// listener accepts from a duplicate of socket. It is nil while the Server is suspended.
	listener *net.UnixListener
	socket   *os.File
	// running is held shared by each command until its last reply is sent, and exclusively by Postpone and Drain.
	running sync.RWMutex
	users   userConnections
}

// handler is a registered command with its types erased.
type handler struct {
	allowsSubtree bool
	users         api.Users
	// bind decodes the arguments of a request.
	bind func(api.Request) (boundHandler, error)
}

type boundHandler func(context.Context, *Call) (json.RawMessage, error)

// Handle registers the handler of a command. The handler's context ends when the client disconnects. To choose the code of
// an error, the handler returns or wraps an *api.Error.
func Handle[Args, Result any](s *Server, command api.Command[Args, Result], run func(context.Context, *Call, Args) (Result, error)) {
	if s.handlers == nil {
		s.handlers = map[string]handler{}
	}
	s.handlers[command.Name] = handler{command.AllowsSubtree, command.Users, func(request api.Request) (boundHandler, error) {
		args, err := decodeArgs[Args](request)
		return func(ctx context.Context, call *Call) (json.RawMessage, error) {
			result, err := run(ctx, call, args)
			if err != nil {
				return nil, err
			}
			return json.Marshal(result)
		}, err
	}}
}

// Listen opens the socket for a mount. If there was one before, the caller must pass that to Retire. If the location is empty,
// clients cannot find the daemon by its store. Calls of Listen, ListenOn and Suspend must not overlap.
func (s *Server) Listen(m mounttable.Mount, location store.Location) error {
	name, err := newSocketName(m, location)
	if err != nil {
		return err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: name})
	if err != nil {
		return err
	}
	s.Suspend()
	s.listener = listener
	go s.accept(listener, name)
	s.socket, err = listener.File()
	return err
}

// Retire closes a socket that Listen has replaced, or does nothing for nil. It refuses clients from then on, even while another
// process still has it open.
func Retire(socket *os.File) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) }) // It cannot fail for a Unix socket.
		_ = socket.Close()
	}
}

// Socket returns the listening socket, which stays the Server's. While another process holds it open, clients wait instead
// of failing.
func (s *Server) Socket() *os.File { return s.socket }

// ListenOn takes over the result of Socket, from an earlier daemon or after Suspend.
func (s *Server) ListenOn(socket *os.File) error {
	listener, err := net.FileListener(socket)
	if err != nil {
		return err
	}
	unixListener, ok := listener.(*net.UnixListener)
	if !ok {
		return errors.Join(errors.New("the control socket is no Unix socket"), listener.Close())
	}
	raw, err := unixListener.SyscallConn()
	if err != nil {
		return err
	}
	// Clients are told the pid of the process that last called listen. If this fails, only their messages are affected.
	_ = raw.Control(func(fd uintptr) { _ = unix.Listen(int(fd), unix.SOMAXCONN) })
	s.socket, s.listener = socket, unixListener
	go s.accept(unixListener, unixListener.Addr().String())
	return nil
}

// Suspend leaves new connections waiting in the socket.
func (s *Server) Suspend() {
	if s.listener != nil {
		_ = s.listener.Close() // Nothing is written to it.
		s.listener = nil
	}
}

// Postpone makes all commands wait until begin is called. It comes before the first Listen or ListenOn.
func (s *Server) Postpone() (begin func()) {
	s.running.Lock()
	return s.running.Unlock
}

// Drain returns once the running commands have been answered. No command is accepted after it.
func (s *Server) Drain() { s.running.Lock() }

func (s *Server) accept(listener *net.UnixListener, socket string) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			// The process has run out of descriptors.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		go func() {
			// An error means that the client has gone, so there is nobody to tell.
			_ = s.serve(conn, socket)
			_ = conn.Close()
		}()
	}
}

// serve answers the one request of a connection.
func (s *Server) serve(conn *net.UnixConn, socket string) error {
	call := &Call{conn: conn, socket: socket, updates: make(chan api.Update, 1)}
	if err := s.identify(call); err != nil {
		return call.send(api.Reply{Type: api.Failed, Error: toAPIError(err)})
	}
	var source io.Reader = conn
	if !call.Caller.Admin {
		defer s.users.remove(call.Caller.UID)
		source = io.LimitReader(conn, api.MaxUserBytes)
	}
	in := bufio.NewReader(source)
	run, err := s.admit(call, in)
	if errors.Is(err, errLegacyClient) {
		return refuseLegacyClient(conn)
	}
	if err != nil {
		return call.send(api.Reply{Type: api.Failed, Error: toAPIError(err)})
	}

	s.running.RLock()
	defer s.running.RUnlock()
	if err := call.send(api.Reply{Type: api.Accepted}); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	go func() { cancel(call.receiveUpdates(in)) }()

	result, err := run(ctx, call)
	if errors.Is(err, context.Canceled) && ctx.Err() != nil {
		// If a malformed update ended the command, the client learns so.
		err = context.Cause(ctx)
	}
	status, statusErr := s.Describe()
	err = errors.Join(err, statusErr)
	if !call.SharesView && s.OutsideOptions != nil {
		status.Options = api.Texts(s.OutsideOptions())
	}
	if !call.Caller.Admin {
		status = statusForUser(status)
		if err != nil && ctx.Err() == nil {
			err = s.errorForUser(call.Caller, err)
		} else if err != nil {
			err = context.Cause(ctx)
		}
	}
	if err != nil {
		return call.send(api.Reply{Type: api.Failed, Error: toAPIError(err), Status: &status})
	}
	return call.send(api.Reply{Type: api.Succeeded, Result: result, Status: &status})
}

// identify finds out who the client is. If it accepts one who is no administrator, it adds the connection to s.users.
func (s *Server) identify(call *Call) error {
	peer, err := peerOf(call.conn)
	if err == nil {
		call.Caller, err = callerOf(call.conn, peer)
	}
	if err != nil || !call.Caller.Admin && !s.AllowOther {
		return errWrongUser
	}
	// This check comes before the first read, so that a client cannot delay it until its pid belongs to another process.
	call.ClientPID, call.SharesView = int(peer.Pid), peerSharesView(call.conn, peer)
	if call.Caller.Admin {
		return nil
	}
	return s.users.add(call.Caller.UID)
}

// admit reads the request, checks that the client may make it, and returns its handler.
func (s *Server) admit(call *Call, in *bufio.Reader) (boundHandler, error) {
	conn := call.conn
	if err := conn.SetReadDeadline(time.Now().Add(answerTimeout)); err != nil {
		return nil, err
	}
	if isLegacyClient(in) {
		return nil, errLegacyClient
	}
	request, err := readRequest(in)
	if err != nil && api.CodeOf(err) == "" {
		return nil, api.Errorf(api.CodeBadRequest, "the daemon got no request that ends in a newline (%v)", err)
	}
	if err != nil {
		return nil, err
	}
	if err := conn.SetReadDeadline(time.Time{}); err != nil {
		return nil, err
	}
	granted := fullAccess
	if !call.SharesView {
		granted = accessByTicket(request.Ticket, call.socket)
	}
	if !call.Caller.Admin {
		return s.routeUser(request, granted)
	}
	return s.route(request, granted)
}

func (s *Server) route(request api.Request, granted access) (boundHandler, error) {
	h, known := s.handlers[request.Command]
	switch {
	case granted == noAccess:
		return nil, ticketNeeded(s.State())
	case !known:
		return nil, unknownCommand(request.Command, maps.Keys(s.handlers))
	case granted == subtreeAccess && !h.allowsSubtree:
		return nil, errSubtreeOnly
	}
	return h.bind(request)
}

func unknownCommand(name string, known iter.Seq[string]) *api.Error {
	return api.Errorf(api.CodeUnknownCommand, "the daemon does not know the command %.100q; %s", name, adviceFor(name, known))
}

func toAPIError(err error) *api.Error {
	converted := api.Error{Code: api.CodeFailed}
	if coded, ok := errors.AsType[*api.Error](err); ok {
		converted = *coded
	}
	converted.Messages = api.Texts(errorlines.Split(err))
	return &converted
}

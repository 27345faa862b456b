package control

import (
	"crypto/rand"
	"encoding/gob"
	"errors"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/gpufs/gpufs/volume"
)

// Handler does a command. It may report progress, which fails once the client has gone, and returns the final reply.
type Handler func(Request, volume.Progress) (Reply, error)

// progressInterval is how often progress is passed on.
const progressInterval = 50 * time.Millisecond

// Server is a daemon's end. It serves commands from root and from this user, for as long as the process lives.
type Server struct {
	Handle Handler

	listener  *net.UnixListener
	answering sync.RWMutex // shared by each command in progress
}

// Listen takes commands for a mount, in place of any before. Without a store it is found only by its mount.
func (s *Server) Listen(device uint64, store string) error {
	key, _, err := storeKey(store)
	if err != nil {
		return err
	}
	name := namePrefix + strings.Trim(mountKey(device), "/") + key + rand.Text()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: name})
	if err != nil {
		return err
	}
	if s.listener != nil {
		err = s.listener.Close()
	}
	s.listener = listener
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				// Descriptors have run out.
				time.Sleep(100 * time.Millisecond)
				continue
			}
			go func() {
				// A client that has gone needs no answer.
				_ = errors.Join(s.answer(conn), conn.Close())
			}()
		}
	}()
	return err
}

func (s *Server) answer(conn *net.UnixConn) error {
	out := gob.NewEncoder(conn)
	if trusted, err := peerIs(conn, 0); err != nil || !trusted {
		return out.Encode(Reply{Final: true, Error: "that mount belongs to another user; run this as its owner or as root"})
	}
	var request Request
	if err := gob.NewDecoder(conn).Decode(&request); err != nil {
		return err
	}
	s.answering.RLock()
	defer s.answering.RUnlock()
	send := func(reply Reply) error {
		return errors.Join(conn.SetWriteDeadline(time.Now().Add(answerTime)), out.Encode(reply))
	}
	if err := send(Reply{}); err != nil {
		return err
	}
	var told time.Time
	reply, err := s.Handle(request, func(done, total int64) error {
		if time.Since(told) < progressInterval {
			return nil
		}
		told = time.Now()
		return send(Reply{Done: done, Total: total})
	})
	if reply.Final = true; err != nil {
		reply.Error = err.Error()
	}
	return send(reply)
}

// Drain returns once the commands in progress are answered. No more are taken.
func (s *Server) Drain() { s.answering.Lock() }

package control

import (
	"crypto/rand"
	"encoding/gob"
	"errors"
	"net"
	"strings"
	"sync"
	"time"
)

// Handler does a command. It may report progress, which fails once the client has gone, and returns the final reply.
type Handler func(command Command, progress func(done, total int64) error) (Reply, error)

// Server is a daemon's end.
type Server struct {
	answering sync.RWMutex // shared by each command in progress
}

// Listen serves commands from root and from this user, for as long as the process lives.
func Listen(device uint64, store string, handle Handler) (*Server, error) {
	key, _, err := storeKey(store)
	if err != nil {
		return nil, err
	}
	name := namePrefix + strings.Trim(mountKey(device), "/") + key + rand.Text()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: name})
	if err != nil {
		return nil, err
	}
	s := new(Server)
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				// Descriptors have run out.
				time.Sleep(100 * time.Millisecond)
				continue
			}
			go func() {
				// A client that has gone needs no answer.
				_ = errors.Join(s.answer(conn, handle), conn.Close())
			}()
		}
	}()
	return s, nil
}

func (s *Server) answer(conn *net.UnixConn, handle Handler) error {
	out := gob.NewEncoder(conn)
	if trusted, err := peerIs(conn, 0); err != nil || !trusted {
		return out.Encode(Reply{Final: true, Error: "that mount belongs to another user; run this as its owner or as root"})
	}
	var command Command
	if err := gob.NewDecoder(conn).Decode(&command); err != nil {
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
	reply, err := handle(command, func(done, total int64) error { return send(Reply{Done: done, Total: total}) })
	if reply.Final = true; err != nil {
		reply.Error = err.Error()
	}
	return send(reply)
}

// Drain returns once the commands in progress are answered. No more are taken.
func (s *Server) Drain() { s.answering.Lock() }

package control

import (
	"bufio"
	"encoding/json"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/api"
)

// Call is a handler's connection to its client. It is safe for concurrent use, also after the handler has returned, because
// cancelled work may report progress once more before it stops.
type Call struct {
	Caller Caller
	// ClientPID is zero if the client is in a pid namespace that the daemon cannot see.
	ClientPID int
	// SharesView is set if the client has the daemon's mount namespace and root directory.
	SharesView bool

	conn    *net.UnixConn
	socket  string
	updates chan api.Update // holds the newest update that the handler has not taken

	// reporting is set while a goroutine sends a progress reply to a user.
	reporting atomic.Bool

	// mu guards the fields below, and is held while a reply is written.
	mu           sync.Mutex
	lastProgress time.Time
	ended        bool // the last reply has been sent, or a write has failed
}

var errCallEnded = errors.New("the client is no longer listening")

// Progress tells the client how much of the work is done. It drops a report that comes soon after the one before. It
// returns an error if the client has gone.
//
// It never waits for a client who is no administrator, since the job may hold a lock that other users' jobs need.
func (c *Call) Progress(done, total int64) error {
	if c.Caller.Admin {
		return c.sendProgress(done, total)
	}
	if c.reporting.CompareAndSwap(false, true) {
		go func() {
			// If the client has gone, the command's context ends.
			_ = c.sendProgress(done, total)
			time.AfterFunc(progressInterval, func() { c.reporting.Store(false) })
		}()
	}
	return nil
}

func (c *Call) sendProgress(done, total int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.lastProgress) < progressInterval {
		return nil
	}
	c.lastProgress = time.Now()
	return c.sendLocked(api.Reply{Type: api.Progress, Done: done, Total: total})
}

// Holding tells the client that its hold is in effect.
func (c *Call) Holding() error { return c.send(api.Reply{Type: api.Holding}) }

// Updates delivers the updates that the client sends. A handler that is slow to take them gets only the newest.
func (c *Call) Updates() <-chan api.Update { return c.updates }

// receiveUpdates reads until the client disconnects or breaks the protocol, and returns which of the two it was.
func (c *Call) receiveUpdates(in *bufio.Reader) error {
	for {
		update, err := readUpdate(in)
		if api.CodeOf(err) != "" {
			return err
		}
		if err != nil {
			return errors.New("the command was cancelled, because its client closed the connection")
		}
		select {
		case <-c.updates:
		default:
		}
		c.updates <- update
	}
}

func (c *Call) send(reply api.Reply) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sendLocked(reply)
}

// sendLocked has a deadline, so that a client that does not read cannot keep the daemon from exiting.
func (c *Call) sendLocked(reply api.Reply) error {
	if c.ended {
		return errCallEnded
	}
	timeout := answerTimeout
	if !c.Caller.Admin {
		timeout = userWriteTimeout
	}
	err := c.conn.SetWriteDeadline(time.Now().Add(timeout))
	if err == nil {
		err = json.NewEncoder(c.conn).Encode(reply)
	}
	c.ended = err != nil || reply.Type == api.Succeeded || reply.Type == api.Failed
	return err
}

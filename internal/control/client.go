package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/api"
)

// Progress is told how much of a command's work is done. If it returns an error, the command is cancelled.
type Progress func(done, total int64) error

// wire is the encoding of a connection: JSON, or that of legacy.go.
type wire interface {
	sendRequest(api.Request) error
	sendUpdate(api.Update) error
	receive() (api.Reply, error)
}

type jsonWire struct {
	out *json.Encoder
	in  *json.Decoder
}

func (w jsonWire) sendRequest(request api.Request) error { return w.out.Encode(request) }
func (w jsonWire) sendUpdate(update api.Update) error    { return w.out.Encode(update) }

func (w jsonWire) receive() (reply api.Reply, err error) {
	err = w.in.Decode(&reply)
	return reply, err
}

// Do runs a command. It returns the result, and the daemon's status as of the end of the command. When ctx ends, Do returns
// the context's error and the command is cancelled. progress may be nil.
func Do[Args, Result any](ctx context.Context, d *Daemon, command api.Command[Args, Result], args Args, progress Progress) (Result, api.Status, error) {
	pending, err := Start(ctx, d, command, args)
	if err != nil {
		var none Result
		return none, api.Status{}, err
	}
	return pending.Wait(progress)
}

// Pending is a command that the daemon has accepted. The caller must call Wait or Cancel.
type Pending[Result any] struct {
	ctx context.Context
	// mu lets Cancel run while Wait replaces the connection.
	mu          sync.Mutex
	conn        daemonConn
	wire        wire
	stopWatcher func() bool
	// again starts the command once more. It is nil if that has been done too often.
	again      func() (*Pending[Result], error)
	repeatable bool
	cancelled  atomic.Bool
	// parts are the pieces of the result that the present connection has brought.
	parts []Result
}

// maxAttempts limits how often one command is sent, since it may be what makes each daemon crash.
const maxAttempts = 4

// Start returns once the daemon has accepted a command. The context governs the whole command.
//
// The socket outlives a daemon that restarts or crashes, and a connection to it waits for the next daemon. So a command that
// has had no effect is sent again.
func Start[Args, Result any](ctx context.Context, d *Daemon, command api.Command[Args, Result], args Args) (*Pending[Result], error) {
	attempts := 0
	var attempt func() (*Pending[Result], error)
	attempt = func() (*Pending[Result], error) {
		attempts++
		p, err := startOnce(ctx, d, command, args)
		switch {
		case attempts == maxAttempts:
		case errors.Is(err, errDisconnected):
			return attempt()
		case err == nil:
			p.again, p.repeatable = attempt, command.Repeatable
		}
		return p, err
	}
	return attempt()
}

var errDisconnected = fmt.Errorf("%w any more", ErrNoDaemon)

func startOnce[Args, Result any](ctx context.Context, d *Daemon, command api.Command[Args, Result], args Args) (*Pending[Result], error) {
	encodedArgs, err := json.Marshal(args)
	if err != nil {
		return nil, err
	}
	conn, err := dial(d.socket, d.owner)
	if err != nil {
		return nil, err
	}
	p := &Pending[Result]{ctx: ctx, conn: conn, wire: jsonWire{json.NewEncoder(conn), json.NewDecoder(conn)}}
	if !strings.Contains(d.socket, jsonKey) {
		p.wire = newLegacyWire(conn)
	}
	disconnect := func() { _ = conn.Close() } // This wakes a read that is waiting.
	p.stopWatcher = context.AfterFunc(ctx, disconnect)

	watchdog := time.AfterFunc(answerTimeout, disconnect)
	err = p.wire.sendRequest(api.Request{Version: api.Version, Command: command.Name, Args: encodedArgs, Ticket: d.ticket})
	// A daemon that refuses this user disconnects without reading. So its reply counts for more than a failed write.
	if api.CodeOf(err) == "" {
		_, err = p.await(api.Accepted, nil)
	}
	if !watchdog.Stop() {
		err = &NotRespondingError{PID: conn.pid}
	}
	if err != nil {
		p.Cancel()
		return nil, err
	}
	return p, nil
}

// Wait waits for the end of the command, as Do does.
func (p *Pending[Result]) Wait(progress Progress) (result Result, status api.Status, err error) {
	defer p.Cancel()
	reply, err := p.awaitFromAnyDaemon(api.Succeeded, progress)
	if reply.Status != nil {
		status = *reply.Status
	}
	if err == nil {
		err = json.Unmarshal(reply.Result, &result)
	}
	return result, status, err
}

// Cancel disconnects, which cancels the command if it is still running. It may be called more than once.
func (p *Pending[Result]) Cancel() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cancelled.Store(true)
	p.stopWatcher()
	_ = p.conn.Close() // It may be closed already.
}

// awaitFromAnyDaemon is await, but follows the mount to its next daemon where that is safe.
func (p *Pending[Result]) awaitFromAnyDaemon(wanted api.ReplyType, progress Progress) (api.Reply, error) {
	for {
		reply, err := p.await(wanted, progress)
		isGone := errors.Is(err, errDisconnected)
		if p.again == nil || p.cancelled.Load() || api.CodeOf(err) != api.CodeRestarting && (!isGone || !p.repeatable) {
			if isGone {
				err = fmt.Errorf("%w; the daemon has died during the command, so run that again", err)
			}
			return reply, err
		}
		next, err := p.again()
		if err != nil {
			return api.Reply{}, err
		}
		p.parts = nil
		p.mu.Lock()
		p.stopWatcher()
		_ = p.conn.Close() // The daemon has closed its end.
		p.conn, p.wire, p.stopWatcher, p.again = next.conn, next.wire, next.stopWatcher, next.again
		p.mu.Unlock()
	}
}

// await reads replies up to one of the wanted type, or up to a failure.
func (p *Pending[Result]) await(wanted api.ReplyType, progress Progress) (api.Reply, error) {
	for {
		reply, err := p.wire.receive()
		switch {
		case err != nil && p.ctx.Err() != nil:
			return reply, p.ctx.Err()
		case IsNotResponding(err):
			return reply, err
		case err != nil:
			return reply, fmt.Errorf("%w (%w)", errDisconnected, err)
		case reply.Error != nil:
			return reply, reply.Error
		case reply.Type == wanted:
			return reply, nil
		case reply.Type == api.Succeeded:
			return reply, errors.New("the daemon ended the command early; it may have been unmounted")
		case reply.Type == api.Part:
			if err := p.addPart(reply.Result); err != nil {
				return reply, err
			}
		case reply.Type == api.Progress && progress != nil:
			if err := progress(reply.Done, reply.Total); err != nil {
				return reply, err
			}
		}
	}
}

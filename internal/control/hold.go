package control

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/internal/api"
)

// maxSegmentsPerUpdate keeps an update within api.MaxLineBytes: a segment number takes at most 20 digits and a comma.
const maxSegmentsPerUpdate = api.MaxLineBytes/21 - 2

// Hold keeps a daemon from removing segments, so that this process can read the store while the daemon writes to it. If the
// daemon exits or restarts, the hold ends; its user then finds a segment missing only if another writer has removed it.
// A Hold is not safe for concurrent use.
type Hold struct {
	pending *Pending[api.None]
	// broken is set after a failed write, which may have sent a part of a line.
	broken bool
	ended  atomic.Bool
}

// Hold returns once the daemon has committed and keeps every segment. The caller must call Release.
func (d *Daemon) Hold(ctx context.Context) (*Hold, error) {
	pending, err := Start(ctx, d, api.Hold, api.None{})
	if err != nil {
		return nil, err
	}
	if _, err := pending.awaitFromAnyDaemon(api.Holding, nil); err != nil {
		pending.Cancel()
		return nil, err
	}
	if err := pending.conn.SetReadDeadline(time.Time{}); err != nil {
		pending.Cancel()
		return nil, err
	}
	// An older daemon keeps sending progress, and ends the hold if nobody reads it.
	h := &Hold{pending: pending}
	go func() {
		_, _ = io.Copy(io.Discard, pending.conn.UnixConn)
		h.ended.Store(true)
	}()
	return h, nil
}

// HasEnded reports whether the daemon has gone, or has been replaced.
func (h *Hold) HasEnded() bool { return h.ended.Load() }

// KeepOnly lets the daemon remove all segments but the listed ones. It cannot fail: if the list does not reach the daemon,
// the daemon keeps more than it must, which is safe.
func (h *Hold) KeepOnly(segments []uint64) {
	if h.broken || len(segments) > maxSegmentsPerUpdate {
		return
	}
	// The list must not be nil, which would be sent as null.
	h.broken = h.pending.wire.sendUpdate(api.Update{KeepSegments: append([]uint64{}, segments...)}) != nil
}

// Release ends the hold.
func (h *Hold) Release() { h.pending.Cancel() }

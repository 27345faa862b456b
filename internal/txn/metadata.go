package txn

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"sync/atomic"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/metalog"
	"github.com/gpufs/gpufs/internal/sys/wait"
)

// Metadata is a volume's log and the index over it. Either can be rebuilt from the other. Other packages read both
// freely, and change neither.
type Metadata struct {
	Log   *metalog.Log
	Index *index.Index
	// Recovery does not change after Open.
	Recovery Recovery

	backing     *store.Store
	space       *blockstore.Space
	logger      *slog.Logger
	readOnly    bool
	indexDamage error

	checkpointing wait.Mutex
	// checkpointSerial goes up when a checkpoint begins and when it ends, so it is odd while one is being written.
	checkpointSerial atomic.Uint64
}

func newMetadata(backing *store.Store, options Options) *Metadata {
	return &Metadata{
		backing: backing, space: blockstore.NewSpace(backing.Disk, backing.Reserved),
		logger: options.Logger, readOnly: options.ReadOnly, indexDamage: options.IndexDamage,
	}
}

// Logger returns the daemon's log.
func (d *Metadata) Logger() *slog.Logger { return d.logger }

// LastCommit returns the number of the last commit that the index has.
func (d *Metadata) LastCommit() uint64 {
	commit, _ := d.Index.Progress()
	return commit
}

// WritesIndex reports whether this process may write the index file.
func (d *Metadata) WritesIndex() bool { return !d.readOnly || d.backing.PrivateIndex }

// OpenLog lists the store's log afresh, for reading what another process has written since this one opened it.
func (d *Metadata) OpenLog() (*metalog.Log, error) { return metalog.Open(d.backing, d.space) }

// flush writes committed records to the index file, in small transactions if the disk is full.
func (d *Metadata) flush() error {
	err := d.Index.Flush(flushBacklog)
	if blockstore.IsFull(err) {
		err = d.writeIndexFile(func() error { return d.Index.Flush(smallTransaction) })
	}
	return err
}

// writeIndexFile calls write, and on a full disk calls it again with the room that the reserve holds for the index
// file. A private index is on another disk, where that would not help.
func (d *Metadata) writeIndexFile(write func() error) error {
	if d.backing.PrivateIndex {
		return write()
	}
	return d.space.Spend(blockstore.Optional, write)
}

// Checkpoint writes all records as of the last commit to the log, and removes the log's older files.
func (d *Metadata) Checkpoint(ctx context.Context) error {
	if err := d.checkpointing.Lock(ctx); err != nil {
		return err
	}
	defer d.checkpointing.Unlock()
	d.checkpointSerial.Add(1)
	defer d.checkpointSerial.Add(1)
	view, err := d.Index.View()
	if err != nil {
		return err
	}
	position, _ := metalog.ParseStamp(view.Stamp).At(view.Commit)
	err = d.Log.WriteCheckpoint(position, view.Export)
	return errors.Join(err, view.Close())
}

// CheckLog reads the log as a rebuild would, and returns an error unless it is intact up to a commit.
//
// It holds no lock while it reads, so commits go on. It does not read those after the given one, which may be half
// written. A checkpoint removes files from under it, so a failure counts only if none was written meanwhile.
func (d *Metadata) CheckLog(ctx context.Context, commit uint64) error {
	for {
		serial := d.checkpointSerial.Load()
		err := d.checkLogOnce(commit)
		if err == nil || serial%2 == 0 && serial == d.checkpointSerial.Load() {
			return err
		}
		// Wait for the end of that checkpoint. The next read usually needs nothing else, since it is of a later commit.
		if err := d.checkpointing.Lock(ctx); err != nil {
			return err
		}
		d.checkpointing.Unlock()
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

func (d *Metadata) checkLogOnce(commit uint64) error {
	if d.readOnly && d.backing.Shared {
		if err := d.Log.Relist(); err != nil {
			return err
		}
	}
	_, reach, err := d.readLog(commit)
	if err != nil {
		return err
	}
	if reach.Commit < commit {
		return fmt.Errorf("the journal is %w: it ends at commit %d of %d", blockstore.ErrDamaged, reach.Commit, commit)
	}
	return d.checkSameHistory(reach)
}

// wholeLog makes readLog read to the end.
const wholeLog = math.MaxUint64

// readLog reads the newest intact checkpoint, and the journal after it until a commit or the end. It returns the position
// of that checkpoint, and the last commit that it reached, also when it fails.
func (d *Metadata) readLog(until uint64) (base, reach metalog.Position, err error) {
	if base, err = d.newestIntactCheckpoint(); err != nil {
		return base, base, err
	}
	// Even a torn checkpoint shows that its commit was durable, so the journal must reach it.
	newest := slices.Max(append(d.Log.Checkpoints(), 0))
	until, reach = max(until, newest), base
	if reach.Commit >= until {
		return base, reach, nil
	}
	_, err = d.Log.Replay(base, func(link metalog.Link, _ [][]byte) error {
		reach = link.Position
		if reach.Commit >= until {
			return index.ErrStop
		}
		return nil
	})
	if errors.Is(err, index.ErrStop) {
		err = nil
	}
	if (err == nil || store.IsLost(err)) && newest > reach.Commit {
		err = fmt.Errorf("the checkpoint of commit %d is %w", newest, blockstore.ErrDamaged)
	}
	return base, reach, err
}

// newestIntactCheckpoint returns the position of the newest checkpoint that can be read to its end, or zero.
func (d *Metadata) newestIntactCheckpoint() (metalog.Position, error) {
	for _, commit := range d.Log.Checkpoints() {
		position, err := d.Log.ReadCheckpoint(commit, func([]byte) error { return nil })
		if !errors.Is(err, blockstore.ErrDamaged) {
			return position, err
		}
	}
	return metalog.Position{}, nil
}

// checkpointParts reads a checkpoint again. At its end it fails if another has taken that one's place. The zero position has no parts.
func (d *Metadata) checkpointParts(at metalog.Position) metalog.Parts {
	return func(each func([]byte) error) error {
		if at.Commit == 0 {
			return nil
		}
		found, err := d.Log.ReadCheckpoint(at.Commit, each)
		if err == nil && found != at {
			err = fmt.Errorf("the checkpoint of commit %d is %w: it was replaced while it was read", at.Commit, blockstore.ErrDamaged)
		}
		return err
	}
}

// DifferenceToCheckpoint is for an index that lacks commits which the journal no longer has. It returns one commit that
// takes the index to the newest checkpoint. The number is zero if no checkpoint is ahead of the index.
func (d *Metadata) DifferenceToCheckpoint() (link metalog.Link, parts [][]byte, err error) {
	link.Position, err = d.newestIntactCheckpoint()
	if err != nil || link.Commit <= d.LastCommit() {
		return metalog.Link{}, nil, err
	}
	parts, err = d.Index.Durable().LeapTo(d.checkpointParts(link.Position))
	return link, parts, err
}

func (d *Metadata) closeFiles() error {
	var logErr, indexErr error
	if d.Log != nil {
		logErr = d.Log.Close()
	}
	if d.Index != nil {
		indexErr = d.Index.Close()
	}
	return errors.Join(logErr, indexErr)
}

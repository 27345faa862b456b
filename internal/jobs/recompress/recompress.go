// Package recompress rewrites blocks under their file's current setting. It also owns the step that gives blocks new
// payloads (Rewriter), which the jobs that make and undo deltas share.
//
// A block gets a new payload and keeps its id. So no block map changes, and every file and snapshot that shared the block
// still does. Each block records the setting that it was written under, so a second run skips it. A delta stays as
// it is unless its file's setting forbids floats; it is then stored alone.
//
// The stored sizes in the inodes that have the block are wrong afterwards, until a recount. The same commit records in
// the totals that one is due, so a recount that is cut short is resumed, also after a crash.
//
// A user's job changes only the blocks that are that user's alone, and takes turns with other jobs (owner.go).
//
// Its lock lets one job at a time replace payloads or recount, and comes before all other locks. A Rewriter's mutex is
// taken inside a commit.
package recompress

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// Job recompresses one volume.
type Job struct {
	// BatchBytes is how many plain bytes one commit rewrites.
	BatchBytes int
	// Turn is how long a user's job may keep other jobs waiting.
	Turn time.Duration

	txn     *txn.Manager
	files   *vfs.FS
	running wait.Mutex
	waiting atomic.Int64 // the jobs that want that lock
}

// New returns a job with batches of the usual size.
func New(m *txn.Manager, files *vfs.FS) *Job {
	return &Job{txn: m, files: files, BatchBytes: m.Blocks.Memory.BatchBytes, Turn: 5 * time.Second}
}

// run is one call of Run.
type run struct {
	*jobs.Pass
	rewriter    *Rewriter
	plain, slab []byte

	// The next batch: its blocks in order, and where each was last seen.
	ids    []index.BlockID
	queued map[index.BlockID]sighting
}

// sighting is a block's place in a file, and that file's setting.
type sighting struct {
	file    vfs.Ino
	number  int64
	setting codec.Setting
}

// Run recompresses the files in some trees. It changes no times. A block that is shared by files with different settings
// gets the setting of the last.
func (j *Job) Run(ctx context.Context, tops []vfs.Ino, progress jobs.Progress) (jobs.Outcome, error) {
	p := &jobs.Pass{Txn: j.txn, FS: j.files, Tops: tops}
	err := j.RunPass(ctx, p, progress)
	return p.Outcome, err
}

// RunPass is Run for a pass that may have a user.
func (j *Job) RunPass(ctx context.Context, p *jobs.Pass, progress jobs.Progress) error {
	r := &run{Pass: p, queued: map[index.BlockID]sighting{}}
	_, err := r.Run(ctx, func() error {
		return j.RewriteFor(ctx, p, func(w *Rewriter) error {
			r.rewriter, r.plain, r.slab = w, make([]byte, j.BatchBytes), make([]byte, j.BatchBytes)
			return r.walk(ctx, progress)
		})
	})
	return err
}

func (r *run) walk(ctx context.Context, progress jobs.Progress) error {
	var doneBytes int64
	err := r.EachFile(func(file vfs.Attr) error {
		setting := r.Txn.Blocks.Effective(r.FS.SettingOf(file.Ino))
		return r.FS.EachBlock(file.Ino, func(number int64, b blocks.Ref) error {
			if isOutdated(b.Block, setting) {
				if err := r.add(ctx, b, sighting{file.Ino, number, setting}); err != nil {
					return err
				}
			}
			if err := r.rewriter.Yield(ctx); err != nil {
				return err
			}
			doneBytes += int64(b.PlainSize)
			return progress.Report(ctx, doneBytes, r.LogicalBytes)
		})
	})
	if err != nil {
		return err
	}
	return r.rewriteBatch(ctx)
}

// isOutdated leaves a delta alone for as long as the setting allows deltas.
func isOutdated(b index.Block, setting codec.Setting) bool {
	if b.Codec == codec.Delta {
		return !setting.Floats
	}
	return b.Recipe != index.RecipeOf(setting)
}

func (r *run) add(ctx context.Context, b blocks.Ref, seen sighting) error {
	if allowed, err := r.rewriter.MayReplace(b, seen.file, seen.number); err != nil || !allowed {
		return err
	}
	if _, queued := r.queued[b.ID]; !queued {
		r.ids = append(r.ids, b.ID)
	}
	r.queued[b.ID] = seen
	if len(r.ids)*r.Txn.Store.Superblock.BlockSize < len(r.plain) {
		return nil
	}
	return r.rewriteBatch(ctx)
}

func (r *run) rewriteBatch(ctx context.Context) error {
	decoded, err := r.Decode(r.ids, r.plain)
	if err != nil {
		return err
	}
	var batch []Replacement
	var plain []blocks.Plain
	for i, data := range decoded {
		if data != nil {
			seen := r.queued[r.ids[i]]
			batch = append(batch, Replacement{ID: r.ids[i], File: seen.file, Number: seen.number})
			plain = append(plain, blocks.Plain{Bytes: data, Checksum: codec.Checksum(data), Setting: seen.setting})
		}
	}
	r.ids = r.ids[:0]
	clear(r.queued)
	payloads, err := r.Txn.Blocks.Compress(plain, r.slab)
	if err != nil {
		return err
	}
	for i := range batch {
		batch[i].Payload = payloads[i]
	}
	changed, err := r.rewriter.Replace(ctx, batch)
	r.Changed += int64(changed)
	return err
}

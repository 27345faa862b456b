// Package dedup makes equal blocks share one stored block.
//
// It keeps a table of the first block that it has seen with each checksum and size. Two blocks are shared only after
// their decoded bytes have been compared. If the trees have more blocks than the table holds, it walks them several
// times, each time for a part of the checksums.
//
// A block that a client has compressed replaces another only if every CPU decoder gives those same bytes. Otherwise a crafted
// payload could make another user's file unreadable on a machine with a different decoder. Floats and deltas need no such
// check, since their format leaves a decoder no choice, but the bases of a delta do.
//
// Of two equal blocks, the earlier one is kept, unless deltas depend on the later one. Replacing such a base would free
// nothing, and could make its deltas be stored alone again.
//
// ShareNew (new.go) is the form for dedup=auto. It keeps its table between calls, so that it reads only new blocks and
// their matches.
//
// Its lock lets one run at a time use the memory for that table, and comes before all other locks. A user's run has a small
// table of its own instead, so it neither waits for that lock nor discards the table of ShareNew.
package dedup

import (
	"context"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

const (
	bytesPerTableEntry = 80
	// Checksums have 32 bits, so different blocks can have the same one. The table keeps this many for each.
	maxCollisions = 8
)

// Job deduplicates one volume.
type Job struct {
	// TableSize is the number of blocks that the table holds.
	TableSize int

	txn     *txn.Manager
	files   *vfs.FS
	running wait.Mutex
	known   *knownBlocks // the table of ShareNew, or nil; running guards it
}

// New returns a job whose table takes an eighth of the memory budget.
func New(m *txn.Manager, files *vfs.FS) *Job {
	return &Job{txn: m, files: files, TableSize: m.Blocks.Memory.Budget / 8 / bytesPerTableEntry}
}

// site is a block at its position in a file.
type site struct {
	ino    vfs.Ino
	number int64
	id     index.BlockID
}

// signature is the key of the table.
type signature struct {
	checksum, size uint32
	// owner is set only by ShareNew, which keeps the blocks of different users apart.
	owner uint32
	// collision tells apart different blocks that have the same checksum and size.
	collision uint8
}

// pair is a block, and an earlier one that may be equal to it.
type pair struct {
	duplicate, original site
	signature
}

// run is one call of Run.
type run struct {
	sharer
	tableSize int
	table     map[signature]site
}

// Run deduplicates the files in some trees among themselves. It changes no times, and works on a full disk.
func (j *Job) Run(ctx context.Context, tops []vfs.Ino, progress jobs.Progress) (jobs.Outcome, error) {
	if err := j.running.Lock(ctx); err != nil {
		return jobs.Outcome{}, err
	}
	defer j.running.Unlock()
	// The memory is enough for only one table.
	j.known = nil
	p := &jobs.Pass{Txn: j.txn, FS: j.files, Tops: tops}
	err := runWithTable(ctx, p, j.TableSize, progress)
	return p.Outcome, err
}

// RunPass is Run for a user's pass. It changes no stored block, and only the block maps of that user's files.
func (j *Job) RunPass(ctx context.Context, p *jobs.Pass, progress jobs.Progress) error {
	const shareOfTable, minTableSize = 4, 4
	return runWithTable(ctx, p, max(j.TableSize/shareOfTable, minTableSize), progress)
}

func runWithTable(ctx context.Context, pass *jobs.Pass, tableSize int, progress jobs.Progress) error {
	r := &run{tableSize: tableSize}
	r.sharer = sharer{
		Pass: pass, sameOwner: pass.User != nil,
		differs: func(p pair) {
			p.collision++
			r.offer(p.duplicate, p.signature)
		},
		keptLater: func(p pair) { r.table[p.signature] = p.duplicate },
	}
	_, err := r.Run(ctx, func() error { return r.walkInParts(ctx, progress) })
	return err
}

func (r *run) walkInParts(ctx context.Context, progress jobs.Progress) error {
	// The parts are not quite equal, so each aims to fill three quarters of the table.
	parts := r.BlockCount/int64(r.tableSize*3/4) + 1
	var doneBytes int64
	for part := range parts {
		r.table = map[signature]site{}
		err := r.EachFile(func(file vfs.Attr) error {
			return r.FS.EachBlock(file.Ino, func(number int64, b blocks.Ref) error {
				if int64(b.PlainSum)*parts>>32 != part {
					return nil
				}
				r.offer(site{file.Ino, number, b.ID}, signature{checksum: b.PlainSum, size: b.PlainSize})
				if err := r.compareUntilFewerThan(ctx, r.pairsPerBatch()); err != nil {
					return err
				}
				doneBytes += int64(b.PlainSize)
				return progress.Report(ctx, doneBytes, r.LogicalBytes)
			})
		})
		if err != nil {
			return err
		}
		if err := r.compareUntilFewerThan(ctx, 1); err != nil {
			return err
		}
	}
	return nil
}

// offer pairs a block with the one that the table has for its signature, or else enters it in the table.
func (r *run) offer(s site, key signature) {
	switch original, seen := r.table[key]; {
	case !seen && len(r.table) < r.tableSize && key.collision < maxCollisions:
		r.table[key] = s
	case seen && original.id != s.id:
		r.pairs = append(r.pairs, pair{s, original, key})
	}
}

package jobs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// Progress is told how much of a job's work is done. A total of zero means that the total is not known. If it returns an
// error, the job ends with that error.
type Progress func(done, total int64) error

// Report is what a job calls between its steps. It returns an error if the job must end. p may be nil.
func (p Progress) Report(ctx context.Context, done, total int64) error {
	if err := ctx.Err(); err != nil || p == nil {
		return err
	}
	return p(done, total)
}

// Outcome is what a job did to blocks. volume.Outcome documents the fields.
type Outcome struct {
	Files, LogicalBytes       int64
	Changed, Unreadable       int64
	StoredBefore, StoredAfter int64
	Excluded, Serving         int64
}

// UserOutcome is what a job did for a user. Its stored sizes are those of the user's files in the trees, and count each block once.
type UserOutcome struct {
	Outcome
	// Held counts the blocks that were left alone, because they are not known to be the user's alone.
	Held int64
}

// Pass is a job that visits the blocks of all files in some trees.
type Pass struct {
	Txn  *txn.Manager
	FS   *vfs.FS
	Tops []vfs.Ino
	// User limits the pass to one user's files. It may be nil.
	User *vfs.User

	// Run fills in the sizes, and the job the rest of the outcome.
	Outcome
	BlockCount, Held int64
}

// EachFile lists the files of the pass, as vfs.FS.EachFile does.
func (p *Pass) EachFile(each func(vfs.Attr) error) error {
	return p.FS.EachFileOf(p.User, p.Tops, each)
}

// Run commits, so that every block has an id, measures the trees, and calls work. It commits again even if work fails.
func (p *Pass) Run(ctx context.Context, work func() error) (Outcome, error) {
	m := p.Txn
	if slices.ContainsFunc(p.Tops, vfs.Ino.InSnapshot) {
		return Outcome{}, fmt.Errorf("what is under %s cannot be changed; name a path outside it", vfs.SnapshotsName)
	}
	if err := m.CheckWritable(); err != nil {
		return Outcome{}, m.Explain(err)
	}
	if err := m.Sync(ctx); err != nil {
		return Outcome{}, err
	}
	if err := p.measure(ctx, &p.StoredBefore); err != nil {
		return Outcome{}, err
	}
	blockSize := m.Store.BlockSize()
	err := p.EachFile(func(file vfs.Attr) error {
		p.Files++
		p.LogicalBytes += file.DataBytes
		p.BlockCount += (file.DataBytes + blockSize - 1) / blockSize
		return ctx.Err()
	})
	if err == nil {
		err = work()
	}
	err = errors.Join(m.Explain(err), m.Sync(context.WithoutCancel(ctx)))
	measureErr := p.measure(ctx, &p.StoredAfter)
	return p.Outcome, cmp.Or(err, measureErr)
}

// measure finds the stored size of the volume, or of the files of a user's pass.
func (p *Pass) measure(ctx context.Context, size *int64) error {
	if p.User == nil {
		*size = p.Txn.State().StoredBytes
		return nil
	}
	counted := bitset.Set[index.BlockID]{}
	return p.EachFile(func(file vfs.Attr) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		return p.FS.EachBlock(file.Ino, func(_ int64, b blocks.Ref) error {
			if counted.Add(b.ID) {
				*size += int64(b.StoredSize)
			}
			return ctx.Err()
		})
	})
}

// Decode decodes blocks into a buffer that has the block size for each. It returns nil for a block that has been freed,
// and for a damaged one, which it counts as unreadable. Any other failure, such as an outage, is an error.
func (p *Pass) Decode(ids []index.BlockID, buffer []byte) (plain [][]byte, err error) {
	m := p.Txn
	table := m.Index.BlockTable()
	var refs []blocks.Ref
	var positions []int
	for i, id := range ids {
		b, err := table.Find(id)
		if err != nil {
			return nil, err
		}
		if b.References > 0 && int64(b.PlainSize) <= m.Store.BlockSize() {
			refs = append(refs, blocks.Ref{ID: id, Block: b})
			positions = append(positions, i)
		}
	}
	plain = make([][]byte, len(ids))
	for i, result := range m.Blocks.Decode(refs, buffer) {
		switch {
		case result.Err == nil:
			plain[positions[i]] = result.Plain
		case errors.Is(result.Err, blocks.ErrFreed):
		case m.Blocks.ProvesDamage(result.Err):
			p.Unreadable++
			m.Blocks.NoteDamage(refs[i], result.Err)
		default:
			return nil, result.Err
		}
	}
	return plain, nil
}

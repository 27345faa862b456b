package txn

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
)

// The disk space that records take in the journal and the index, for use in claims.
const (
	// MetadataClaim covers one change to names or attributes.
	MetadataClaim = 2 << 10
	// BlockRecordClaim covers the records of one new block.
	BlockRecordClaim = 64
	// sealClaim covers what the record of an encrypted payload has in addition.
	sealClaim = 64
)

// Claims admits changes. Each change claims the disk space that storing it will take before it is accepted, and
// blockstore.Space holds that space in the reserve. Space for records and space for payloads are claimed separately. A
// change that frees space claims none for its records, since the reserve always has room to delete everything.
//
// A claim that does not fit first makes room by committing and cleaning, so its caller must hold no lock. It then fails
// with errno.NoSpace. Every claim, even of zero, fails with errno.ReadOnly if the volume takes no changes.
type Claims struct {
	manager *Manager
	space   *blockstore.Space

	unflushed    atomic.Int64 // claims for committed records that the index file does not have yet
	preallocated atomic.Int64 // bytes of files for which fallocate holds space
	full         fullness
	rootRoom     rootRoom
}

// Records claims space for records.
func (c *Claims) Records(ctx context.Context, bytes int64) error {
	return c.logIfFull(c.retry(ctx, func() bool { return c.claimOutsideRootRoom(ctx, bytes, c.space.Claim) }))
}

// ReleaseRecords ends a claim for records.
func (c *Claims) ReleaseRecords(bytes int64) { c.space.Release(bytes) }

// Payloads claims space in segments.
func (c *Claims) Payloads(ctx context.Context, bytes int64) error {
	return c.logIfFull(c.tryPayloads(ctx, bytes))
}

func (c *Claims) tryPayloads(ctx context.Context, bytes int64) error {
	return c.retry(ctx, func() bool { return c.claimOutsideRootRoom(ctx, bytes, c.space.ClaimPayloads) })
}

// PayloadsToFree is like Payloads, for a change that frees more than it writes. On a full disk it may use root's room, and
// part of the room that is kept for cleaning.
func (c *Claims) PayloadsToFree(ctx context.Context, bytes int64) error {
	err := c.retry(ctx, func() bool { return bytes == 0 || c.space.ClaimPayloads(bytes) })
	if errors.Is(err, errno.NoSpace) && c.space.Overdraw(bytes) {
		return nil
	}
	return c.logIfFull(err)
}

// PayloadsPreallocated is like Payloads, for a write to a file for which fallocate holds space. held returns how much that is
// now, since the file can give it up at any time. Small writes leave dead blocks, so it cleans before it takes the room of
// later writes or of the cleaner.
func (c *Claims) PayloadsPreallocated(ctx context.Context, bytes int64, held func() int64) error {
	err := c.retry(ctx, func() bool { return c.space.ClaimDeferred(bytes, held(), blockstore.Optional) })
	if errors.Is(err, errno.NoSpace) && c.space.ClaimDeferred(bytes, held(), blockstore.Promised) {
		return nil
	}
	return c.logIfFull(err)
}

// ReleasePayloads ends any claim for space in segments.
func (c *Claims) ReleasePayloads(bytes int64) { c.space.ReleasePayloads(bytes) }

// Blocks claims space for some payloads and their records, and returns a function that ends the claim.
func (c *Claims) Blocks(ctx context.Context, payloads []blocks.Payload) (release func(), err error) {
	records, bytes := c.sizeOfClaims(payloads)
	if err := c.Payloads(ctx, bytes); err != nil {
		return nil, err
	}
	if err := c.Records(ctx, records); err != nil {
		c.ReleasePayloads(bytes)
		return nil, err
	}
	return func() {
		c.ReleasePayloads(bytes)
		c.ReleaseRecords(records)
	}, nil
}

// BlocksIfRoom is like Blocks, for work that can wait. A failure is not logged, since no change is refused.
func (c *Claims) BlocksIfRoom(ctx context.Context, payloads []blocks.Payload) (release func(), err error) {
	records, bytes := c.sizeOfClaims(payloads)
	if err := c.IfRoom(ctx, bytes, records); err != nil {
		return nil, err
	}
	return func() {
		c.ReleasePayloads(bytes)
		c.ReleaseRecords(records)
	}, nil
}

// IfRoom is like Preallocate, and says why it has failed.
func (c *Claims) IfRoom(ctx context.Context, payloads, records int64) error {
	if err := c.tryPayloads(ctx, payloads); err != nil {
		return err
	}
	if !c.space.Claim(records) {
		c.ReleasePayloads(payloads)
		return errno.NoSpace
	}
	return nil
}

// ForNewRecord returns the claim for the records of a new payload that is no delta.
func (c *Claims) ForNewRecord() int64 { return BlockRecordClaim + c.forSeal() }

func (c *Claims) forSeal() int64 {
	if c.manager.Store.Keys == nil {
		return 0
	}
	return sealClaim
}

// ForBlocks returns the claim for the payloads of a number of whole blocks that may not shrink.
func (c *Claims) ForBlocks(count int) int64 {
	return int64(count) * (c.manager.Store.BlockSize() + c.manager.Blocks.Overhead())
}

func (c *Claims) sizeOfClaims(payloads []blocks.Payload) (records, bytes int64) {
	for i := range payloads {
		records += RecordClaim(payloads[i].Bases) + c.forSeal()
		bytes += int64(len(payloads[i].Bytes)) + c.manager.Blocks.Overhead()
	}
	return records, bytes
}

// Preallocate claims space for writes that have not come yet, and reports whether it could. A failure is not logged,
// since no change is refused.
func (c *Claims) Preallocate(ctx context.Context, payloads, records int64) bool {
	return c.IfRoom(ctx, payloads, records) == nil
}

// CountPreallocated says that a claim from Preallocate now stands for some bytes of a file, or with negative arguments
// that it no longer does. Until the writes come, the cleaner may borrow that room.
func (c *Claims) CountPreallocated(fileBytes, claim int64) {
	c.preallocated.Add(fileBytes)
	c.space.Defer(claim)
}

// Snapshot claims the growth of the reserve that a new snapshot, and optionally a restore, will cause. The caller calls
// the returned function after its commit.
func (c *Claims) Snapshot(ctx context.Context, restoring bool) (release func(), err error) {
	// A claim for records is three times their size in the log.
	growth := c.maxLogBytes(true, restoring) - c.maxLogBytes(len(c.manager.State().Snapshots) > 0, false)
	claim := MetadataClaim + 3*growth
	if err := c.Records(ctx, claim); err != nil {
		return nil, err
	}
	return func() {
		c.UpdateReserve()
		c.ReleaseRecords(claim)
	}, nil
}

func (c *Claims) retry(ctx context.Context, claim func() bool) error {
	if err := c.manager.CheckWritable(); err != nil {
		return err
	}
	const maxAttempts = 3
	for attempt := 0; !claim(); attempt++ {
		if attempt == maxAttempts {
			return errno.NoSpace
		}
		if files := c.manager.hooks.Files; attempt == 1 && files != nil && files.HasOrphans() {
			// The kernel says that a deleted file is unused only a moment after the deletion has returned.
			time.Sleep(20 * time.Millisecond)
		}
		if err := c.MakeRoom(ctx); err != nil {
			return err
		}
	}
	return nil
}

// MakeRoom ends all claims that a commit can end, and gives dead space back. It returns an error only if the context has
// ended or the volume takes no changes.
func (c *Claims) MakeRoom(ctx context.Context) error {
	m := c.manager
	if err := m.CheckWritable(); err != nil {
		return err
	}
	if m.hooks.MakeRoom != nil {
		m.hooks.MakeRoom(ctx)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return m.CheckWritable()
}

// UpdateReserve recomputes the part of the reserve that lets a full store delete, clean and write a checkpoint. The next
// claim takes that space from the disk.
func (c *Claims) UpdateReserve() {
	state := c.manager.State()
	segmentBytes, fullSegment := c.manager.Blocks.SegmentUsage()
	c.space.SetBase(min(segmentBytes+c.preallocated.Load(), fullSegment))
	c.space.SetLogBase(c.maxLogBytes(len(state.Snapshots) > 0, state.Restoring != 0))
}

// FitReserve is UpdateReserve, after which the reserve grows or shrinks to just what is needed now.
func (c *Claims) FitReserve() {
	c.UpdateReserve()
	c.space.Fit()
}

// ReserveFileSize returns the value for Store.Reserved when the store is opened again.
func (c *Claims) ReserveFileSize() int64 { return c.space.Loose() }

// maxLogBytes is the most that a checkpoint, or a commit that deletes everything, can take. With a snapshot, deleted
// records move to the history table. A restore also copies the snapshot's own records.
func (c *Claims) maxLogBytes(hasSnapshots, restoring bool) int64 {
	const bytesPerChange = 512
	m := c.manager
	indexBytes, _ := m.Index.Usage()
	_, backlog := m.Index.Progress()
	journal, checkpoint := m.Log.Usage()
	// Both the index and the log have every record. The log compresses them, but also has those that were replaced.
	records := min(indexBytes+int64(backlog)*bytesPerChange, (journal+checkpoint)*5/4)
	var changeLists int64
	if m.State().Features.Has(features.ChangeLists) {
		// Each record that moves to the history has its key written once more.
		changeLists = records / 2
	}
	switch {
	case restoring:
		return 3*records + changeLists
	case hasSnapshots:
		return records*3/2 + changeLists
	}
	return records
}

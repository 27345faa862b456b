package txn

import (
	"context"
	"maps"
	"math"
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
)

// SegmentInfo describes a segment.
type SegmentInfo struct {
	index.Segment
	Number uint64
	Size   int64
}

// ListSegments describes all segments as of about the last commit. It takes no lock that a commit needs.
func (m *Manager) ListSegments() ([]SegmentInfo, error) {
	sizes := m.Blocks.SegmentSizes()
	records, err := m.Index.Durable().Segments()
	if err != nil {
		return nil, err
	}
	all := make([]SegmentInfo, 0, len(sizes))
	for number, size := range sizes {
		all = append(all, SegmentInfo{records[number], number, size})
	}
	return all, nil
}

// SealSegments ends appends to segments from ListSegments, and returns those that it could seal, with their current
// records. It skips a segment that has uncommitted payloads, or has gained live bytes since it was listed. The live
// bytes of a sealed segment can only shrink.
func (m *Manager) SealSegments(ctx context.Context, listed []SegmentInfo) (sealed []SegmentInfo, err error) {
	const perLockHold = 256
	for some := range slices.Chunk(listed, perLockHold) {
		if sealed, err = m.sealSome(ctx, some, sealed); err != nil {
			return nil, err
		}
	}
	return sealed, m.Failure()
}

func (m *Manager) sealSome(ctx context.Context, listed, sealed []SegmentInfo) ([]SegmentInfo, error) {
	if err := m.committing.Lock(ctx); err != nil {
		return nil, err
	}
	defer m.committing.Unlock()
	// After a failure, the state in memory may be ahead of the journal.
	if err := m.Failure(); err != nil {
		return nil, err
	}
	for _, s := range listed {
		current := m.state.segments[s.Number]
		if current.LiveBytes > s.LiveBytes {
			continue
		}
		ok, err := m.Blocks.SealSegment(s.Number)
		if err != nil {
			return nil, err
		}
		if ok {
			s.Segment = current
			sealed = append(sealed, s)
		}
	}
	return sealed, nil
}

// SealSegmentsOf keeps new payloads out of the segments of damaged blocks. One that has been deleted may still be open for appending.
func (m *Manager) SealSegmentsOf(ctx context.Context, damaged []blocks.Ref) error {
	segments := map[uint64]SegmentInfo{}
	for _, ref := range damaged {
		segments[ref.Segment] = SegmentInfo{Number: ref.Segment, Segment: index.Segment{LiveBytes: math.MaxInt64}}
	}
	_, err := m.SealSegments(ctx, slices.Collect(maps.Values(segments)))
	return err
}

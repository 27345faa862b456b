package clean

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/internal/txn"
)

// Each fsync to a store with immutable files makes a segment. When there are many small ones they are merged, to keep
// listings and reads short.
const (
	smallSegmentBytes = 256 << 10
	maxSmallSegments  = 128
)

// plan chooses the segments for one call of Clean. It offers each segment at most once, and none that was created after
// it began, so the call ends however fast others write.
type plan struct {
	*Cleaner
	effort     txn.Effort
	untried    map[uint64]int64 // the sizes of the segments that it may still offer
	mergeSmall bool
}

func (c *Cleaner) newPlan(effort txn.Effort) *plan {
	p := &plan{Cleaner: c, effort: effort, untried: c.txn.Blocks.SegmentSizes()}
	maps.DeleteFunc(p.untried, func(number uint64, _ int64) bool { return c.unreadable[number] })
	small := 0
	for _, size := range p.untried {
		if size < smallSegmentBytes {
			small++
		}
	}
	p.mergeSmall = c.txn.Store.ImmutableFiles && (small >= maxSmallSegments || effort == txn.Thorough && small > 1)
	return p
}

// next returns the deadest segments that are worth cleaning, with about enough live bytes to fill one new segment.
func (p *plan) next() (victims []txn.SegmentInfo, err error) {
	candidates, err := p.txn.ListSegments()
	if err != nil {
		return nil, err
	}
	totalBytes, room := p.txn.Blocks.SegmentUsage()
	var liveBytes int64
	for _, s := range candidates {
		liveBytes += s.LiveBytes
	}
	bloated := totalBytes > liveBytes*6/5
	candidates = slices.DeleteFunc(candidates, func(s txn.SegmentInfo) bool {
		_, untried := p.untried[s.Number]
		wanted := p.isWorthCleaning(s, bloated) || p.mergeSmall && s.Size < smallSegmentBytes
		return !untried || !wanted || p.holds.keep(s.Number)
	})
	slices.SortFunc(candidates, func(a, b txn.SegmentInfo) int {
		return cmp.Or(cmp.Compare(deadShare(b), deadShare(a)), cmp.Compare(a.Number, b.Number))
	})
	for _, s := range candidates {
		delete(p.untried, s.Number)
		victims = append(victims, s)
		room -= s.LiveBytes
		// On a full disk, the reserve has room for only one segment's live bytes.
		if room <= 0 || p.effort == txn.DiskFull {
			break
		}
	}
	return victims, nil
}

// isWorthCleaning weighs the space to be gained against the bytes to be copied. Routine cleaning takes segments that are
// half dead. It takes fuller ones only while the store is bloated: more than a fifth larger than its live data.
func (p *plan) isWorthCleaning(s txn.SegmentInfo, bloated bool) bool {
	const minGain = 256 << 10
	switch p.effort {
	case txn.Thorough:
		return deadShare(s) > 0.01
	case txn.DiskFull:
		return deadShare(s) > 0.05
	default:
		return deadBytes(s) >= minGain && (deadShare(s) > 0.5 || bloated && deadShare(s) > 0.15)
	}
}

func deadBytes(s txn.SegmentInfo) int64 { return max(s.Size-s.LiveBytes, 0) }

func deadShare(s txn.SegmentInfo) float64 { return float64(deadBytes(s)) / float64(max(s.Size, 1)) }

package scrub

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/check"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/txn"
)

// These bounds keep the state within a few KiB.
const (
	maxSuspectRanges = 64
	maxNamedFiles    = 5
	maxTextBytes     = 512
)

var setting = index.LocalSetting("scrub")

// state is stored as JSON, which docs/format.md specifies. What its fields point to is never changed.
type state struct {
	Current *position `json:"current,omitempty"`
	Last    *Summary  `json:"last,omitempty"`
}

// Summary says what a scrub has done.
type Summary struct {
	Began time.Time `json:"began"`
	Ended time.Time `json:"ended,omitzero"`
	// Blocks and Bytes have been read. TotalBytes is about how many Bytes there will be in the end.
	Blocks     int64 `json:"blocks"`
	Bytes      int64 `json:"bytes"`
	TotalBytes int64 `json:"total_bytes"`
	// HealedBlocks were damaged, and are intact now. DamagedBlocks are still damaged. Once the scrub has ended, they include
	// the deltas of damaged bases.
	HealedBlocks  int64 `json:"healed_blocks"`
	DamagedBlocks int64 `json:"damaged_blocks"`
	// NotHealed says why the first of them was not healed.
	NotHealed string `json:"not_healed,omitempty"`
	// DamagedFiles is set at the end, and FirstFiles then names the first few, escaped for printing.
	DamagedFiles int64    `json:"damaged_files"`
	FirstFiles   []string `json:"first_files,omitempty"`
}

// position is all that is needed to continue a scrub.
type position struct {
	Summary
	Next        place  `json:"next"`
	LastSegment uint64 `json:"last_segment"`
	// Suspects includes every segment in which damage has remained.
	Suspects segmentRanges `json:"suspects,omitempty"`
}

// segmentRanges is a set of segments, as the first and the last number of each range. It may have more than was added to it.
type segmentRanges [][2]uint64

func (r segmentRanges) has(number uint64) bool {
	return slices.ContainsFunc(r, func(span [2]uint64) bool { return span[0] <= number && number <= span[1] })
}

// with returns a set that has one more segment. A full set widens the range that is nearest to it.
func (r segmentRanges) with(number uint64) segmentRanges {
	if r.has(number) {
		return r
	}
	r = slices.Clone(r)
	distance := func(span [2]uint64) uint64 { return max(span[0], number) - min(span[1], number) }
	nearest := 0
	for i := range r {
		if distance(r[i]) < distance(r[nearest]) {
			nearest = i
		}
	}
	if len(r) == 0 || len(r) < maxSuspectRanges && distance(r[nearest]) > 1 {
		return append(r, [2]uint64{number, number})
	}
	r[nearest] = [2]uint64{min(r[nearest][0], number), max(r[nearest][1], number)}
	return r
}

func startOf(segments []segment) position {
	p := position{Summary: Summary{Began: time.Now().UTC()}}
	for _, g := range segments {
		p.LastSegment, p.TotalBytes = g.number, p.TotalBytes+g.LiveBytes
	}
	return p
}

// readState takes a state that it cannot read for none, which only makes the next scrub start early and from the beginning.
func readState(m *txn.Manager) state {
	text, _ := m.Index.Setting(setting)
	return parseState(text)
}

func parseState(text string) (s state) {
	if json.Unmarshal([]byte(text), &s) != nil {
		return state{}
	}
	return s
}

// publish makes the position that of the job.
func (s *scrub) publish() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Current = new(s.position)
}

// finish makes the scrub the job's last.
func (s *scrub) finish(files []check.DamagedFile) Summary {
	last := s.Summary
	last.Ended, last.TotalBytes, last.DamagedFiles = time.Now().UTC(), last.Bytes, int64(len(files))
	for _, file := range files[:min(len(files), maxNamedFiles)] {
		name := fmt.Sprint("deleted inode ", file.Ino)
		if len(file.Paths) > 0 {
			name = file.Paths[0]
		}
		last.FirstFiles = append(last.FirstFiles, shorten(name))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state = state{Last: &last}
	return last
}

func shorten(text string) string {
	if len(text) > maxTextBytes {
		text = text[:maxTextBytes] + "…"
	}
	return human.Escape(text)
}

// save commits the job's state. If the store cannot take it, only this process has it.
func (s *scrub) save(ctx context.Context) error {
	s.savedAt = time.Now()
	// On a full disk, the reserve is for deletions.
	if !s.healer.MayWrite() || !s.txn.Features().Has(features.Retention) || s.txn.Claims.IsFull() {
		return nil
	}
	s.mu.Lock()
	current := s.state
	s.mu.Unlock()
	if current == (state{}) {
		return nil
	}
	text, err := json.Marshal(current)
	if err != nil {
		return err
	}
	return s.txn.Commit(ctx, func(e *txn.Edit) error {
		e.SetSetting(setting, string(text))
		return nil
	})
}

package txn

import (
	"fmt"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/blockstore"
)

// A crash leaves data in segments that no commit names. That data was never acknowledged, and the cleaner removes it. But
// a log that has lost its end leaves the same picture, and then the data is all that is left of acknowledged files. So
// such data counts as the remains of a crash only if something shows that the log is whole. Otherwise its segments are
// set aside, and the user is told.

// handleLostCommits must run before the volume's first commit.
func (m *Manager) handleLostCommits() error {
	loss := m.detectLostCommits()
	switch {
	case loss == nil:
		return nil
	case m.options.ReadOnly && m.Store.PrivateIndex:
		// The store's writer has replaced a journal file while it was being read, and Open tries again.
		return loss
	case m.options.ReadOnly:
		m.Recovery.LostCommits = loss
		m.logger.Warn("the store's newest changes may be missing; bring the journal files back if you can, or else run gpufs fsck --repair", "cause", loss)
		return nil
	}
	suspects := m.suspectSegments()
	for _, name := range suspects {
		if err := m.Store.SetAside(name); err != nil {
			return fmt.Errorf("%w, and its segments cannot be set aside: %w; remove that cause, or mount with ro", loss, err)
		}
	}
	note := fmt.Sprintf("%v; any later changes are missing, and the segments that may hold their data (%d) are kept under %s/ in the store",
		loss, len(suspects), blockstore.SetAsideFolder)
	m.Recovery.SetAside = append(m.Recovery.SetAside, note)
	m.logger.Error(note)
	return m.Log.AcceptLoss(m.LastCommit())
}

// detectLostCommits returns why the log may lack its last commits, or nil.
func (m *Manager) detectLostCommits() error {
	commit := m.LastCommit()
	if known := max(m.Log.Witnessed(), m.Recovery.indexFileCommit, m.Recovery.intentLogCommit); known > commit {
		return fmt.Errorf("the journal is %w: it ends at commit %d, but commit %d was durable", blockstore.ErrDamaged, commit, known)
	}
	// The index file has every commit up to about a second before a crash, and a witness file is as new as the newest
	// journal file. A bucket's lease tells whether its last writer has crashed, and a redo log knows the last commit.
	logIsWhole := m.Recovery.UsedIndexFile && !m.Store.PrivateIndex || m.Log.Witnessed() > 0 || m.Store.TookOver || m.Redo.MatchesStore()
	// A reader beside a running writer sees the segments of commits that are still on their way.
	besideWriter := m.options.ReadOnly && m.Store.PrivateIndex
	if logIsWhole || besideWriter || !slices.ContainsFunc(m.suspectSegments(), m.isAfterLastCommit) {
		return nil
	}
	return fmt.Errorf("the journal may be %w: it ends at commit %d, and no commit explains the segments after %x",
		blockstore.ErrDamaged, commit, m.state.LastSegment)
}

func (m *Manager) isAfterLastCommit(segment blockstore.Name) bool {
	return segment.Number > m.state.LastSegment
}

// suspectSegments returns the segments in which lost commits may have put blocks.
func (m *Manager) suspectSegments() (names []blockstore.Name) {
	sizes := m.Blocks.SegmentSizes()
	for _, number := range slices.Sorted(maps.Keys(sizes)) {
		name := blockstore.Name{Kind: blockstore.Segment, Number: number}
		mayHaveGrown := !m.Store.ImmutableFiles && sizes[number] > m.state.segments[number].LiveBytes
		if (m.isAfterLastCommit(name) || mayHaveGrown) && !m.Store.WasRetired(name) {
			names = append(names, name)
		}
	}
	return names
}

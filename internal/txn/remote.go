package txn

import (
	"cmp"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/store/metalog"
)

// ApplyRemote applies a commit that another machine has made. Only a follower calls it, one commit at a time. A follower
// makes no commits of its own, so the commit lock is not needed.
func (m *Manager) ApplyRemote(link metalog.Link, parts [][]byte, touched index.Touched) (err error) {
	if err := m.replayCommit(link, parts...); err != nil {
		return err
	}
	defer m.publish()
	if touched.Totals != nil {
		m.state.Totals = *touched.Totals
	}
	if touched.Features {
		if err := m.reloadFeatures(); err != nil {
			return err
		}
	}
	m.state.QuotaWork, err = m.Index.QuotaWork()
	if err != nil {
		return err
	}
	if touched.Snapshots {
		return m.reloadSnapshots()
	}
	return nil
}

// reloadSnapshots keeps the objects of the snapshots that still exist, since the file layer points to them.
func (m *Manager) reloadSnapshots() error {
	all, err := ReadSnapshots(m.Index.Reader)
	if err != nil {
		return err
	}
	before := map[index.Snapshot]*Snapshot{}
	for _, s := range m.state.Snapshots {
		before[s.Snapshot] = s
	}
	for i, s := range all {
		all[i] = cmp.Or(before[s.Snapshot], s)
		delete(before, s.Snapshot)
	}
	for _, s := range before {
		s.Deleted.Store(true)
	}
	m.state.Snapshots = all
	return nil
}

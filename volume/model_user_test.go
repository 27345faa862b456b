package volume

import (
	"errors"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/vfs"
)

// modelUser is in root's group, which may list the model's new directories and read its new files.
var modelUser = private.User{UID: alice.UID, Groups: []uint32{0}}

func (w *workload) changeOwner() {
	if p := w.choose(w.pick(6) == 0); p != nil {
		uid := []uint32{modelUser.UID, modelUser.UID, modelUser.UID, bobUID}[w.pick(4)]
		if _, err := w.SetAttr(p.ino, AttrChange{UID: &uid}); w.expect(err, ifFlagged(p)) {
			p.uid = uid
		}
	}
}

// rewriteForUser runs one of a user's jobs, which must leave every block of other owners and of snapshots as it is stored.
func (w *workload) rewriteForUser() {
	if !w.hasDeltas() {
		return
	}
	w.durably(w.Sync())
	before := w.payloadsThatOthersHold()
	var outcome jobs.UserOutcome
	var err error
	switch base := w.choose(false); {
	case base != nil && w.pick(3) == 0:
		outcome, err = w.private().DeltaFor(modelUser, wholeTree, private.Ino(base.ino), nil)
		if errors.Is(err, private.ErrUnreadableBase) {
			return
		}
	case w.pick(2) == 0:
		outcome, err = w.private().DedupFor(modelUser, wholeTree, nil)
	default:
		outcome, err = w.private().RecompressFor(modelUser, wholeTree, nil)
	}
	require.NoError(w.t, err)
	require.Zero(w.t, outcome.Unreadable)
	require.Equal(w.t, before, w.payloadsThatOthersHold())
	w.changedForUser += outcome.Changed
}

func (w *workload) payloadsThatOthersHold() map[Ino]map[index.BlockID]string {
	all := map[Ino]map[index.BlockID]string{}
	note := func(ino Ino, p *plainFile) {
		if p.children == nil {
			all[ino] = w.payloadsOf(vfs.Ino(ino))
		}
	}
	w.root.each("", func(_ string, p *plainFile) {
		if p.uid != modelUser.UID {
			note(p.ino, p)
		}
	})
	for _, s := range w.kept {
		s.root.each("", func(_ string, p *plainFile) { note(inSnapshot(w.snapshotList().Named(s.name), p.ino), p) })
	}
	return all
}

package vfs

import (
	"context"
	"errors"
	"fmt"
	"path"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
)

// This file sets and reports quotas. charge.go enforces them, and labels.go says which directory's quota a file is in.

// quotas is the file layer's state of quotas.
type quotas struct {
	// ledger is nil unless the volume is writable.
	ledger *quota.Ledger
	// changing is held to add or remove a directory's quota, and to label. limiting is held to change any limit.
	changing, limiting wait.Mutex
	// labelling is nil while all labels are right. It is set under the lock of the whole tree.
	labelling atomic.Pointer[labelling]

	mu sync.Mutex // guards the next two
	// stored is a read-only volume's ledger, as of the commit storedAt.
	stored   *quota.Ledger
	storedAt uint64
}

func (fs *FS) openQuotas() (err error) {
	if top := fs.txn.State().QuotaWork.Labelling; top != 0 {
		fs.quotas.labelling.Store(newLabelling(Ino(top)))
	}
	fs.quotas.ledger, err = fs.txn.OpenLedger()
	return err
}

// HasQuotaWork reports whether FinishQuotaWork has anything to do. A labelling that came with a copy waits until the store has
// changes of its own, since it would be such a change, and later backups would then be refused.
func (fs *FS) HasQuotaWork() bool {
	state := fs.txn.State()
	return state.QuotaWork.Uncounted != 0 || state.QuotaWork.Labelling != 0 && state.CopyOf == 0
}

// CountInodes counts the inodes that the store had before it got the feature quotas.
func (fs *FS) CountInodes(ctx context.Context) error {
	return fs.txn.CountInodes(ctx, fs.options.CountStep)
}

// FinishQuotaWork completes that count, and a labelling.
func (fs *FS) FinishQuotaWork(ctx context.Context) error {
	if err := fs.quotas.changing.Lock(ctx); err != nil {
		return err
	}
	defer fs.quotas.changing.Unlock()
	if err := fs.CountInodes(ctx); err != nil || !fs.HasQuotaWork() {
		return err
	}
	return fs.finishLabelling(ctx)
}

// errNeedsLabelling says that a change of limits would add or remove a directory's quota.
var errNeedsLabelling = errors.New("the change needs a labelling")

// SetQuota changes limits, and returns once they are durable and the files that they cover are counted.
func (fs *FS) SetQuota(ctx context.Context, key quota.Key, change quota.Change) error {
	if err := fs.txn.Features().Require(features.Quotas); err != nil {
		return err
	}
	if err := fs.txn.CheckWritable(); err != nil {
		return err
	}
	if err := fs.CountInodes(ctx); err != nil {
		return err
	}
	// Most changes need not wait for a labelling, which can take long.
	if err := fs.setLimit(ctx, key, change, false); !errors.Is(err, errNeedsLabelling) {
		return err
	}
	if err := fs.quotas.changing.Lock(ctx); err != nil {
		return err
	}
	defer fs.quotas.changing.Unlock()
	if err := fs.finishLabelling(ctx); err != nil {
		return err
	}
	if err := fs.setLimit(ctx, key, change, true); err != nil {
		return err
	}
	if err := fs.finishLabelling(ctx); err != nil {
		return fmt.Errorf("the quota is changed, but its files are not all counted yet, which gpufs finishes as soon as it can: %w", err)
	}
	return nil
}

// setLimit claims no disk space, since the reserve always has room for so small a commit. With mayLabel, the caller holds
// quotas.changing, and no labelling is under way.
func (fs *FS) setLimit(ctx context.Context, key quota.Key, change quota.Change, mayLabel bool) error {
	if err := fs.checkQuotaKey(key); err != nil {
		return err
	}
	if err := fs.quotas.limiting.Lock(ctx); err != nil {
		return err
	}
	defer fs.quotas.limiting.Unlock()
	ledger := fs.quotas.ledger
	old := ledger.Status(key).Limit
	limit := change.AppliedTo(old)
	relabels := key.Kind == quota.Directory && (old == quota.Unlimited) != (limit == quota.Unlimited)
	switch {
	case limit.Bytes < 0 || limit.Files < 0:
		return errno.Invalid
	case limit == old:
		return nil
	case relabels && !mayLabel:
		return errNeedsLabelling
	}
	obsolete, err := fs.obsoleteQuotas()
	if err != nil {
		return err
	}
	err = fs.txn.Commit(ctx, func(e *txn.Edit) error {
		for _, other := range obsolete {
			e.SetQuotaLimit(other, quota.Unlimited)
		}
		e.SetQuotaLimit(key, limit)
		if relabels {
			e.SetLabelling(index.Ino(key.ID))
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, other := range obsolete {
		ledger.SetLimit(other, quota.Unlimited)
	}
	// Only now may a label name the directory, because a replay could bring that label back without the commit.
	if relabels {
		return fs.startLabelling(Ino(key.ID), limit)
	}
	ledger.SetLimit(key, limit)
	return nil
}

func (fs *FS) checkQuotaKey(key quota.Key) error {
	if key.Kind != quota.Directory {
		if key.Kind >= quota.Kinds || key.ID != uint64(uint32(key.ID)) {
			return errno.Invalid
		}
		return nil
	}
	if Ino(key.ID).InSnapshot() {
		return fmt.Errorf("a directory in %s cannot have a quota; name one outside it", SnapshotsName)
	}
	attr, err := fs.Attr(Ino(key.ID))
	if err == nil && FileType(attr.Mode) != syscall.S_IFDIR {
		return errno.NotDirectory
	}
	return err
}

// startLabelling gives a directory its first limits, or removes its last. No change to names sees only half of that.
func (fs *FS) startLabelling(dir Ino, limit quota.Amount) error {
	unlock := fs.names.lockToChange(wholeTree)
	defer unlock()
	ledger := fs.quotas.ledger
	fs.quotas.labelling.Store(newLabelling(dir))
	ledger.SetLimit(directoryKey(dir), limit)
	attr, err := fs.Attr(dir)
	if err := unlessStale(err); err != nil {
		return err
	}
	ledger.Nest(uint64(dir), uint64(attr.Quota))
	if attr.Links == 0 {
		ledger.NoteDeleted(uint64(dir))
	}
	return nil
}

// obsoleteQuotas returns some quotas of deleted directories that no snapshot can bring back.
func (fs *FS) obsoleteQuotas() (keys []quota.Key, err error) {
	const maxChecked = 16
	committed := fs.txn.Index.Durable()
	for _, dir := range fs.quotas.ledger.SomeDeleted(maxChecked) {
		// A record that leaves the live tree enters the history, so in this order none is missed.
		_, exists, err := committed.Inode(index.Ino(dir))
		if err == nil && !exists {
			exists, err = committed.HasPastInode(index.Ino(dir))
		}
		if err != nil {
			return nil, err
		}
		if !exists {
			keys = append(keys, directoryKey(Ino(dir)))
		}
	}
	return keys, nil
}

// readQuotas returns what a function finds in the ledger, and marks the quotas whose usage is still being counted.
func (fs *FS) readQuotas(read func(*quota.Ledger) []quota.Status) ([]quota.Status, error) {
	if err := fs.txn.Features().Require(features.Quotas); err != nil {
		return nil, err
	}
	state, ledger := fs.txn.State(), fs.quotas.ledger
	if ledger == nil {
		var err error
		if ledger, err = fs.storedLedger(); err != nil {
			return nil, err
		}
	}
	all := read(ledger)
	counting := !state.Features.Has(features.Quotas) || state.QuotaWork.Uncounted != 0 || state.Restoring != 0
	top := uint64(state.QuotaWork.Labelling)
	for i := range all {
		isLabelled := all[i].Kind == quota.Directory && (all[i].ID == top || top == uint64(Root))
		all[i].Counting = counting || isLabelled
	}
	return all, nil
}

func (fs *FS) storedLedger() (*quota.Ledger, error) {
	q := &fs.quotas
	q.mu.Lock()
	defer q.mu.Unlock()
	if commit := fs.txn.LastCommit(); q.stored == nil || q.storedAt != commit {
		ledger, err := txn.ReadLedger(fs.txn.Index.Durable())
		if err != nil {
			return nil, err
		}
		q.stored, q.storedAt = ledger, commit
	}
	return q.stored, nil
}

// Quota returns one quota.
func (fs *FS) Quota(key quota.Key) (quota.Status, error) {
	if key.Kind >= quota.Kinds {
		return quota.Status{}, errno.Invalid
	}
	all, err := fs.readQuotas(func(l *quota.Ledger) []quota.Status { return []quota.Status{l.Status(key)} })
	if err != nil {
		return quota.Status{}, err
	}
	return all[0], nil
}

// ListQuotas returns all quotas that have limits, and the usage of every user and group.
func (fs *FS) ListQuotas() ([]quota.Status, error) { return fs.readQuotas((*quota.Ledger).List) }

// QuotasOver returns the quotas of the directories that an inode lies in, from the inside out, and first its own.
func (fs *FS) QuotasOver(ino Ino) ([]quota.Status, error) {
	if ino.InSnapshot() || fs.top.snapshot != nil || !fs.txn.Features().Has(features.Quotas) {
		return nil, nil
	}
	attr, err := fs.Attr(ino)
	if err != nil {
		return nil, err
	}
	// Asking the index spares a follower its ledger, unless a quota applies.
	own, err := fs.txn.Index.QuotaLimit(index.QuotaKey{Kind: uint8(quota.Directory), ID: uint64(ino)})
	innermost := uint64(attr.Quota)
	if quota.Amount(own) != quota.Unlimited {
		innermost = uint64(ino)
	}
	if err != nil || innermost == 0 {
		return nil, err
	}
	return fs.readQuotas(func(l *quota.Ledger) []quota.Status { return l.Around(innermost) })
}

// DirectoryPaths returns the paths of directories, relative to the root. It leaves out those that have been deleted. It lists each
// directory above them once, so many directories with one parent cost little more than one.
func (fs *FS) DirectoryPaths(dirs []Ino) (map[Ino]string, error) {
	// children has, for each directory on the way from the root, those of its entries that lead on.
	children := map[Ino]map[Ino]bool{}
	for _, dir := range dirs {
		for dir != Root && !dir.InSnapshot() {
			attr, err := fs.Attr(dir)
			if err := unlessStale(err); err != nil {
				return nil, err
			}
			if attr.Links == 0 || children[attr.Parent][dir] {
				break
			}
			if children[attr.Parent] == nil {
				children[attr.Parent] = map[Ino]bool{}
			}
			children[attr.Parent][dir] = true
			dir = attr.Parent
		}
	}
	paths := map[Ino]string{Root: "."}
	for todo := []Ino{Root}; len(todo) > 0; todo = todo[1:] {
		parent := todo[0]
		wanted := children[parent]
		if len(wanted) == 0 {
			continue
		}
		err := fs.listEntries(parent, 0, func(entry Entry) bool {
			if wanted[entry.Ino] {
				delete(wanted, entry.Ino)
				paths[entry.Ino], todo = path.Join(paths[parent], entry.Name), append(todo, entry.Ino)
			}
			return len(wanted) > 0
		})
		if err != nil {
			return nil, err
		}
	}
	found := make(map[Ino]string, len(dirs))
	for _, dir := range dirs {
		if paths[dir] != "" {
			found[dir] = paths[dir]
		}
	}
	return found, nil
}

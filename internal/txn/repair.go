package txn

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/store"
)

// Repaired says what a repair did, and what it could not bring back.
type Repaired struct {
	Done, Lost []string
}

// Damage says which of a store's two copies of its metadata are damaged.
type Damage struct {
	Index, Log bool
}

// repair is one run of Repair.
type repair struct {
	*Metadata
	Repaired
	setAside func(blockstore.Name) error
}

// Repair rebuilds a damaged index from the log, or a damaged log from the index. If both are damaged, it goes back to
// the last commit that the log reaches. The store must not be open. Repair calls setAside, which must keep a file's
// bytes, before it gives up any file that may hold something.
func Repair(backing *store.Store, logger *slog.Logger, damage Damage, setAside func(blockstore.Name) error) (Repaired, error) {
	if !damage.Index && !damage.Log {
		return Repaired{}, nil
	}
	r := &repair{Metadata: newMetadata(backing, Options{Logger: logger}), setAside: setAside}
	err := r.run(damage)
	return r.Repaired, errors.Join(err, r.closeFiles())
}

func (r *repair) run(damage Damage) error {
	if err := r.openLog(); err != nil {
		return err
	}
	if !damage.Log {
		r.Done = append(r.Done, "rebuilt the index from the log")
		if err := r.rebuildIndex(); err != nil {
			return err
		}
		return r.flush()
	}
	for _, name := range r.Log.Files() {
		if err := r.setAside(name); err != nil {
			return err
		}
	}
	r.Done = append(r.Done, "set the damaged log aside")
	loadIndex := r.keepIndex
	if damage.Index {
		loadIndex = r.rollBack
	}
	if err := loadIndex(); err != nil {
		return err
	}
	return r.replaceLog()
}

func (r *repair) keepIndex() error {
	if _, err := r.openIndex(); err != nil {
		return err
	}
	if r.Log.Witnessed() > r.LastCommit() {
		return r.giveUpLaterCommits()
	}
	return nil
}

func (r *repair) rollBack() error {
	base, reach, damage := r.readLog(wholeLog)
	if damage != nil && !errors.Is(damage, blockstore.ErrDamaged) {
		return damage
	}
	if reach.Commit == 0 {
		return errors.Join(damage, errors.New("neither the index nor the log holds a whole commit; restore the store from a backup"))
	}
	if err := r.loadCheckpoint(base); err != nil {
		return err
	}
	if _, err := r.replayJournal(); err != nil && !errors.Is(err, blockstore.ErrDamaged) {
		return err
	}
	return r.giveUpLaterCommits()
}

func (r *repair) replaceLog() error {
	if err := r.Checkpoint(context.Background()); err != nil {
		return err
	}
	r.ReportUnlessFull("updating the index", r.flush())
	if err := r.Log.Abandon(r.LastCommit()); err != nil {
		return err
	}
	// The damaged journal file seemed to be needed as long as a later one existed. This keeps the checkpoint, and removes that file.
	if err := r.Checkpoint(context.Background()); err != nil {
		return err
	}
	r.Done = append(r.Done, "wrote a new log from the index")
	return nil
}

// giveUpLaterCommits is for commits that were durable, and that both the index and the log have lost. They may have put
// blocks in any segment that can grow. The cleaner would remove those, so they are set aside.
func (r *repair) giveUpLaterCommits() error {
	var totals index.Totals
	if r.backing.ImmutableFiles {
		totals, _ = r.Index.Totals() // without them, all segments are set aside
	}
	sizes, err := r.backing.Disk.List(blockstore.Segment, totals.LastSegment)
	if err != nil {
		return err
	}
	for number := range sizes {
		if err := r.setAside(blockstore.Name{Kind: blockstore.Segment, Number: number}); err != nil {
			return err
		}
	}
	r.Done = append(r.Done, fmt.Sprintf("set the segments aside, and went back to commit %d", r.LastCommit()))
	lost := fmt.Sprintf("all changes after commit %d", r.LastCommit())
	if latest, err := r.latestChange(); err == nil {
		lost += ", which are those after " + latest.Format(time.RFC3339Nano)
	}
	r.Lost = append(r.Lost, lost)
	return nil
}

func (r *repair) latestChange() (latest time.Time, err error) {
	err = r.Index.Inodes(func(_ index.Ino, inode index.Inode) error {
		if inode.Ctime.After(latest) {
			latest = inode.Ctime
		}
		return nil
	})
	return latest, err
}

// SettleIntentLog follows a repair of the log. If the store has an intent log, it commits what is left of that, as a mount would.
func (r *Repaired) SettleIntentLog(backing *store.Store, options Options) error {
	names, err := listIntentLogs(backing, false)
	if err != nil || len(names) == 0 {
		return err
	}
	options.ReadOnly, options.Manual, options.repairing = false, true, true
	m, err := Open(backing, options)
	if err != nil {
		return err
	}
	r.Done, r.Lost = append(r.Done, "replayed the intent log"), append(r.Lost, m.Recovery.SetAside...)
	return errors.Join(m.CommitLast(context.Background()), m.Close())
}

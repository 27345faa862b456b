package index

import (
	"slices"
	"sync"
	"sync/atomic"
)

// Index is a volume's metadata, including the changes that are not committed yet. It is safe for concurrent use.
type Index struct {
	Reader
	place File
	room  *Room // a pointer, so that an Index stays comparable

	// growthMu keeps a view from opening during a write that may make bbolt map the file again; see writeToFile.
	growthMu sync.Mutex
	views    atomic.Int32 // how many are open

	// fileMu is held shared to use file, and exclusively only to replace the pointer or to close the index.
	fileMu sync.RWMutex
	file   *boltFile // nil if the whole index is in memory
	// sharesFile is set by ShareFile.
	sharesFile bool

	// overlayMu guards overlay and the changes of every batch. Like mu, it is usually held for less time than it takes to
	// wake a thread, so it is a Mutex, which spins, and not an RWMutex.
	overlayMu sync.Mutex
	// overlay has the newest change of each key that the file does not have yet.
	overlay *changeSet

	mu sync.Mutex // guards the fields below
	// unflushed has the newest committed change of each such key.
	unflushed       *changeSet
	unflushedWeight int
	// committed is the last commit of the index, and flushed is the last that the file has in full.
	committed, flushed uint64
	// stamp is set by SetStamp, and flushedStamp is the one that the file had after the last complete Flush.
	stamp, flushedStamp string
}

func newIndex(place File, file *boltFile, commit uint64) *Index {
	x := &Index{
		place: place, file: file, committed: commit, flushed: commit,
		overlay: newChangeSet(), unflushed: newChangeSet(),
	}
	x.source = overlaySource{x, &x.overlayMu, x.overlay}
	return x
}

// Durable returns a reader that sees a change only once it is committed.
func (x *Index) Durable() Reader { return Reader{overlaySource{x, &x.mu, x.unflushed}} }

// InMemory returns an empty index with no file.
func InMemory() *Index { return newIndex(File{}, nil, 0) }

// Room returns by how many bytes the index's files may grow now, and false if there is no limit.
type Room func() (bytes int64, limited bool)

// LimitGrowth makes Flush and Compact fail as on a full disk when they lack room. Call it before the first of them.
func (x *Index) LimitGrowth(room Room) {
	if room != nil {
		x.room = &room
	}
	if x.file != nil {
		x.file.room = x.room
	}
}

// ShareFile gives up bbolt's lock on the file, and on any that replaces it. The caller must keep other writers away by itself. It
// is for a process whose successor may have to start while the dead process still has its descriptors. Call it before the first Flush.
func (x *Index) ShareFile() {
	x.sharesFile = true
	if x.file != nil {
		x.file.unlock()
	}
}

// Close closes the file, and flushes nothing. It waits for the views of that file to be closed.
func (x *Index) Close() error {
	x.fileMu.Lock()
	defer x.fileMu.Unlock()
	if x.file == nil {
		return nil
	}
	return x.file.close()
}

// Progress returns the last commit that the index has, and how many committed changes wait for Flush. A large change
// counts once for every 512 bytes.
func (x *Index) Progress() (commit uint64, backlog int) {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.committed, x.unflushedWeight
}

// Usage returns how many bytes of the file hold records, and how many the file takes on the disk.
func (x *Index) Usage() (live, used int64) {
	x.fileMu.RLock()
	defer x.fileMu.RUnlock()
	if x.file == nil {
		return 0, 0
	}
	return x.file.usage()
}

// Committed tells the index that the batch is durable in the journal. The caller must report commits in order.
func (x *Index) Committed(b *Batch) {
	changes := b.latest()
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, c := range changes {
		x.unflushedWeight += c.weight()
		if older, replaced := x.unflushed.ReplaceOrInsert(sorted(c)); replaced {
			x.unflushedWeight -= older.change.weight()
		}
	}
	x.committed = b.commit
}

// Flush moves all committed changes into the file, in transactions of about perTransaction changes. Only one Flush or
// Compact may run at a time.
//
// Only the last transaction raises the file's commit number. A crash before it leaves some changes applied, which
// does no harm, since replaying the journal sets each of those keys again.
func (x *Index) Flush(perTransaction int) error {
	if err := x.createFileIfMissing(); err != nil {
		return err
	}
	// A clone takes constant time, so commits do not wait while the changes are listed.
	x.mu.Lock()
	commit, flushed, unflushed := x.committed, x.flushed, x.unflushed.Clone()
	stamp, flushedStamp := x.stamp, x.flushedStamp
	x.mu.Unlock()
	if commit == flushed && stamp == flushedStamp && unflushed.Len() == 0 {
		return nil
	}
	waiting := make([]*change, 0, unflushed.Len())
	unflushed.Ascend(func(s sortedChange) bool {
		waiting = append(waiting, s.change)
		return true
	})

	for last := false; !last; {
		var changes []change
		for weight := 0; len(changes) < len(waiting) && weight < perTransaction; {
			c := waiting[len(changes)]
			changes, weight = append(changes, *c), weight+c.weight()
		}
		written := waiting[:len(changes)]
		waiting = waiting[len(changes):]
		last = len(waiting) == 0
		if last {
			changes = append(changes, trailer(x.place.ID, commit, stamp))
		} else if stamp != "" {
			changes = append(changes, trailer(x.place.ID, flushed, stamp))
		}
		if err := x.writeToFile(changes); err != nil {
			return err
		}
		x.dropFlushed(written)
	}
	x.markFlushed(commit, stamp)
	return nil
}

func (x *Index) markFlushed(commit uint64, stamp string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.flushed, x.flushedStamp = commit, stamp
}

// writeToFile writes one transaction.
//
// When the file outgrows its mapping, bbolt waits for all read transactions to end, and new ones wait behind it. So one
// long view would stall every lookup. Therefore the mapping may grow only if no view is open, and none can open meanwhile.
func (x *Index) writeToFile(changes []change) error {
	x.growthMu.Lock()
	mayRemap := x.views.Load() == 0
	if mayRemap {
		defer x.growthMu.Unlock()
	} else {
		x.growthMu.Unlock()
	}
	x.fileMu.RLock()
	defer x.fileMu.RUnlock()
	return x.file.write(changes, mayRemap)
}

// dropFlushed removes from memory the changes that the file now has. It takes the locks for only a few at a time.
func (x *Index) dropFlushed(flushed []*change) {
	for some := range slices.Chunk(flushed, 32) {
		x.mu.Lock()
		x.unflushedWeight -= dropUnlessReplaced(x.unflushed, some)
		x.mu.Unlock()
		x.overlayMu.Lock()
		dropUnlessReplaced(x.overlay, some)
		x.overlayMu.Unlock()
	}
}

// dropUnlessReplaced removes some changes from a set, but keeps a newer change of the same key. It returns the weight of
// the changes that it removed.
func dropUnlessReplaced(changes *changeSet, some []*change) (weight int) {
	for _, c := range some {
		if current, found := changes.Delete(searchKey(c.key)); found && current.change != c {
			changes.ReplaceOrInsert(current)
		} else if found {
			weight += c.weight()
		}
	}
	return weight
}

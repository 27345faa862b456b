package redo

import (
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/gpufs/gpufs/internal/kept"
)

// Recovery has two steps, with the fence of a shared store between them. Inspect decides which epochs the store lacks. Until the
// fence, a commit of the dead daemon may still arrive, so only Resume merges those epochs.
//
// The merged records become those of the current epoch, and stay in the log until its commit. So a replay writes nothing to
// the store, and after another crash it simply runs again.

var errDamaged = errors.New("the log of those changes is damaged")

// Inspect compares the log with the store's last commit. readCommit returns the parts of that commit, or nil if they are gone. Its
// error is the only one that Inspect returns; a log that cannot be replayed has a Loss.
func (l *Log) Inspect(last uint64, readCommit func() ([][]byte, error)) error {
	if l == nil {
		return nil
	}
	h := l.header
	isNew := !slices.ContainsFunc(l.mapping[:headerBytes], func(b byte) bool { return b != 0 })
	l.crashed = !isNew && h.format.Load() != formatClosed
	if !l.crashed {
		return nil
	}
	if err := l.checkHeader(); err != nil {
		l.Refuse(err)
		return nil
	}
	p := l.position
	if markOf := l.config.MarkOf; markOf != nil && last-p.durable <= 1 && markOf(p.durable) != h.marks[p.durable%2].Load() {
		l.Refuse(fmt.Errorf("they follow another commit %d than the store has, so it has been changed from elsewhere", p.durable))
		return nil
	}
	if last == p.durable {
		return nil
	}
	if last == p.durable+1 {
		parts, err := readCommit()
		if err != nil {
			return err
		}
		switch sum := sumOfCommit(parts); {
		case h.fencing.Load() == last && len(parts) == 1 && len(parts[0]) == 0:
			l.Fenced(last)
			return nil
		case h.appending.Load() == last && h.appendingSum.Load() == sum && p.frozen != noRegion:
			l.Committed(last)
			return nil
		}
	}
	l.Refuse(fmt.Errorf("they follow commit %d, but the store is at commit %d, so it has been changed from elsewhere", p.durable, last))
	return nil
}

func (l *Log) checkHeader() error {
	h := l.header
	var valid bool
	l.position, valid = unpackPosition(h.position.Load())
	switch length := h.lossLength.Load(); {
	case length > 0:
		return errors.New(string(h.loss[:min(int(length), len(h.loss))]))
	case h.format.Load() != formatOpen:
		return errors.New("their log is damaged, or is that of another version of gpufs")
	case h.store != l.config.Store.ID:
		return errors.New("they belong to another store")
	case h.bufferBytes != int64(len(l.config.Buffers)) || h.regionBytes != int64(len(l.regions[0].bytes)):
		return errors.New("they were made with another value of memory=")
	case !valid:
		return errDamaged
	}
	return nil
}

// Refuse gives the log up. Loss returns the cause from now on, also after further crashes, until Empty is called.
func (l *Log) Refuse(cause error) {
	l.Spoil(cause)
	l.loss = cause
	// At worst, a request is then answered with a file that is lost, and its program gets the error from the next one.
	_ = l.config.Memory.DropReceipts()
}

// Loss returns why changes that were acknowledged before a crash cannot be replayed, or nil.
func (l *Log) Loss() error {
	if l == nil {
		return nil
	}
	return l.loss
}

// Crashed reports whether the last user of the log made changes, and did not close it.
func (l *Log) Crashed() bool { return l != nil && l.crashed }

// MatchesStore reports whether the log shows that the store has all the commits that were made before a crash.
func (l *Log) MatchesStore() bool { return l.isActive() && l.crashed }

// BeforeFence comes before a fence enters the journal.
func (l *Log) BeforeFence(commit uint64) {
	if l.MatchesStore() {
		l.header.fencing.Store(commit)
	}
}

// Fenced follows a fence, which has used up a commit's number without committing any epoch.
func (l *Log) Fenced(commit uint64) {
	if l.MatchesStore() {
		l.moveTo(position{durable: commit, frozen: l.position.frozen, current: l.position.current})
	}
}

// Resume starts the epoch after the store's last commit. If that epoch's region is not empty, the caller must replay it.
func (l *Log) Resume(last uint64) error {
	if !l.isActive() {
		return nil
	}
	if !l.crashed {
		return l.start(last)
	}
	merged := l.position.unused()
	if err := l.merge(&l.regions[merged]); err != nil {
		l.Refuse(err)
		return nil
	}
	l.moveTo(position{durable: last, frozen: noRegion, current: merged})
	l.header.appending.Store(0)
	return nil
}

// start makes an empty log out of one that is new or closed.
func (l *Log) start(last uint64) error {
	h := l.header
	if err := l.Empty(); err != nil {
		return err
	}
	// An earlier daemon may have had more buffers.
	if err := l.config.Memory.Clear(kept.Buffers, int64(len(l.config.Buffers))); err != nil {
		return err
	}
	if h.store != l.config.Store.ID {
		h.lastIno.Store(0)
		h.store = l.config.Store.ID
	}
	h.bufferBytes, h.regionBytes = int64(len(l.config.Buffers)), int64(len(l.regions[0].bytes))
	h.appending.Store(0)
	h.fencing.Store(0)
	h.lossLength.Store(0)
	l.regions[0].reset()
	l.moveTo(position{durable: last, frozen: noRegion, current: 0})
	return nil
}

// merge copies the records of the uncommitted epochs into an unused region. It takes back what unfinished changes have done
// to write buffers and to receipts, and leaves out the operations that serve only for that. All of it can be repeated.
func (l *Log) merge(into *Region) error {
	into.reset()
	undos, requests := map[int]Op{}, map[uint64]bool{}
	var record Record
	for _, region := range [...]int{l.position.frozen, l.position.current} {
		if region == noRegion {
			continue
		}
		err := l.each(&l.regions[region], func(op *Op) error {
			switch op.Kind {
			case Undo:
				undos[op.Buffer] = *op
				return nil
			case Request:
				requests[op.ID] = true
				return nil
			case Buffered:
				delete(undos, op.Buffer)
			}
			record.bytes = append(record.bytes, op.raw...)
			return nil
		})
		if err != nil {
			return err
		}
	}
	into.Publish(&record)
	for _, op := range undos {
		copy(l.Buffer(op.Buffer)[op.From:op.Length], l.Buffer(op.Spare)[op.From:op.Length])
	}
	l.config.Memory.RecoverReceipts(func(id uint64) bool { return requests[id] })
	return nil
}

// Buffer returns a whole write buffer, given its number from an Op.
func (l *Log) Buffer(number int) []byte {
	size := l.config.Store.BlockSize
	return l.config.Buffers[number*size:][:size:size]
}

// Each passes on the operations of the current epoch, in order. An Op is valid only during its call.
func (l *Log) Each(each func(*Op) error) error { return l.each(l.Current(), each) }

func (l *Log) each(r *Region, each func(*Op) error) error {
	t := unpackTail(r.published.Load())
	if int(t.length) > len(r.bytes) || crc32.Update(emptyTail.sum, castagnoli, r.bytes[:t.length]) != t.sum {
		return errDamaged
	}
	size := l.config.Store.BlockSize
	return parse(r.bytes[:t.length], len(l.config.Buffers)/size, size, each)
}

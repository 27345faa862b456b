package dedup

import (
	"context"
	"errors"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/vfs"
)

// errOutdated says that the table of ShareNew must be made again.
var errOutdated = errors.New("the table of known blocks is outdated")

// newRun is one attempt of ShareNew.
type newRun struct {
	sharer
	known    *knownBlocks
	capacity int
	// isFresh says that the table was made for this attempt, so that making it again would not help.
	isFresh bool
}

// ShareNew makes pending files share each committed block that has an equal in a file with dedup=auto and the same owner.
// It changes no times, works on a full disk, and returns the number of blocks that it could not read.
//
// The first call reads the block maps of all such files, but none of their data. Later calls do that again only when the
// table has filled up, or has lost track of a block that still exists.
func (j *Job) ShareNew(ctx context.Context, files []vfs.Attr) (unreadable int64, err error) {
	if err := j.running.Lock(ctx); err != nil {
		return 0, err
	}
	defer j.running.Unlock()
	for {
		r := &newRun{known: j.known, capacity: j.TableSize * bytesPerTableEntry / bytesPerKnownBlock, isFresh: j.known == nil}
		r.sharer = sharer{Pass: &jobs.Pass{Txn: j.txn, FS: j.files}, sameOwner: true, differs: r.keepDuplicate, keptLater: r.keepDuplicate}
		if r.isFresh {
			if err := r.load(ctx); err != nil {
				return 0, err
			}
			j.known = r.known
		}
		if err := r.share(ctx, files); !errors.Is(err, errOutdated) {
			return r.Unreadable, err
		}
		j.known = nil
	}
}

func (r *newRun) keepDuplicate(p pair) { r.known.set(p.signature, p.duplicate) }

func signatureOf(b blocks.Ref, owner uint32) signature {
	return signature{checksum: b.PlainSum, size: b.PlainSize, owner: owner}
}

// load makes the table. It leaves out pending files, which are entered when their turn comes, and it leaves room for them.
func (r *newRun) load(ctx context.Context) error {
	r.known = &knownBlocks{entries: map[signature]knownBlock{}}
	return r.Txn.Index.Durable().Inodes(func(number index.Ino, inode index.Inode) error {
		ino := vfs.Ino(number)
		if err := ctx.Err(); err != nil || vfs.FileType(inode.Mode) != syscall.S_IFREG || inode.DataBytes == 0 || r.FS.Pending().Has(ino) {
			return err
		}
		err := r.loadFile(ctx, ino, &inode)
		if errors.Is(err, index.ErrDamaged) {
			// One damaged file must not stop the sharing of all others.
			r.Unreadable++
			return nil
		}
		return err
	})
}

func (r *newRun) loadFile(ctx context.Context, ino vfs.Ino, inode *index.Inode) error {
	if takesPart, err := r.takesPart(ino, inode); err != nil || !takesPart {
		return err
	}
	return r.FS.EachBlock(ino, func(number int64, b blocks.Ref) error {
		key, here := signatureOf(b, inode.UID), site{ino, number, b.ID}
		switch known, found := r.known.entries[key]; {
		case !found:
			r.known.set(key, here)
			r.known.shrinkTo(r.capacity * 3 / 4)
		case known.id == b.ID:
			r.known.addHolder(key, here)
		}
		return ctx.Err()
	})
}

// takesPart reports whether a file has a name, and dedup=auto.
func (r *newRun) takesPart(ino vfs.Ino, inode *index.Inode) (bool, error) {
	if inode.Links == 0 {
		return false, nil
	}
	p, err := r.FS.Policy(ino)
	if errors.Is(err, errno.Stale) {
		return false, nil
	}
	return p.Dedup.Auto, err
}

func (r *newRun) share(ctx context.Context, files []vfs.Attr) error {
	for _, file := range files {
		var lastMatch site
		err := r.FS.EachBlock(file.Ino, func(number int64, b blocks.Ref) (err error) {
			key, here := signatureOf(b, file.UID), site{file.Ino, number, b.ID}
			if lastMatch, err = r.match(key, here, lastMatch); err != nil {
				return err
			}
			if lastMatch.id != 0 && lastMatch.id != b.ID {
				r.pairs = append(r.pairs, pair{here, lastMatch, key})
			}
			if err := r.compareUntilFewerThan(ctx, r.pairsPerBatch()); err != nil {
				return err
			}
			return ctx.Err()
		})
		if err != nil {
			return err
		}
	}
	return r.compareUntilFewerThan(ctx, 1)
}

// match returns a site that has a block with the same signature, or the zero site. It enters the new block in the table.
// previous is the match of the block before.
func (r *newRun) match(key signature, here, previous site) (original site, err error) {
	if key.checksum&r.known.mask != 0 {
		return r.siteAt(position{previous.ino, previous.number + 1}, key)
	}
	if original, err = r.lookUp(key); err != nil {
		return site{}, err
	}
	if original.id != 0 {
		r.known.addHolder(key, here)
		return original, nil
	}
	if len(r.known.entries) >= r.capacity && !r.isFresh {
		// Many entries may be of deleted files.
		return site{}, errOutdated
	}
	r.known.set(key, here)
	r.known.shrinkTo(r.capacity)
	return site{}, nil
}

// lookUp returns a site that still has the block which the table has for a signature, or the zero site.
func (r *newRun) lookUp(key signature) (site, error) {
	known, found := r.known.entries[key]
	if !found {
		return site{}, nil
	}
	for i, at := range known.holders {
		holder, err := r.siteAt(at, key)
		if err != nil {
			return site{}, err
		}
		if holder.id == 0 {
			continue
		}
		if i > 0 {
			known.holders = [2]position{at}
		}
		known.id = holder.id
		r.known.entries[key] = known
		return holder, nil
	}
	b, err := r.Txn.Index.BlockTable().Find(known.id)
	if err == nil && known.hasOthers && b.References > b.Dependants && !r.isFresh {
		err = errOutdated
	}
	return site{}, err
}

// siteAt returns the block at a position, if that has the signature and its file takes part. Otherwise it returns the
// zero site.
func (r *newRun) siteAt(at position, key signature) (site, error) {
	if at.ino == 0 {
		return site{}, nil
	}
	b, inode, err := r.FS.BlockAt(at.ino, at.number)
	if err != nil || b.ID == 0 || signatureOf(b, inode.UID) != key {
		return site{}, err
	}
	if takesPart, err := r.takesPart(at.ino, &inode); err != nil || !takesPart {
		return site{}, err
	}
	return site{at.ino, at.number, b.ID}, nil
}

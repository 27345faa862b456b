package bucket

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/sys/storefile"
)

// This file has what the rotation of a master key needs in order to leave nothing under the old key, in the bucket or on this machine.

// generationFile is in a local folder. It has a generation of the master key, in decimal. The folder's index and cache have nothing
// that is sealed under an older one. A missing file counts as generation 1.
const generationFile = "generation"

// HasSetAside reports whether blockstore.SetAsideFolder has any object.
func (b *Bucket) HasSetAside() (found bool, err error) {
	err = b.list(blockstore.SetAsideFolder+"/", "", func(key string, _ object) bool {
		// Some consoles make an empty object for the folder itself.
		found = found || !strings.HasSuffix(key, "/")
		return !found
	})
	return found, err
}

// ExpireThrough returns when the last of the segments and log objects up to the given numbers can be deleted, or the zero time once
// they are gone. The volume must have removed all of those that it knows, apart from fences.
//
// A segment or a checkpoint that the volume does not know is retired now. It comes from an upload that seemed to fail, or from
// a writer that was fenced off.
func (b *Bucket) ExpireThrough(segment, commit uint64) (due time.Time, err error) {
	b.retired.deleteDue()
	for _, kind := range blockstore.Kinds {
		last := commit
		if kind == blockstore.Segment {
			last = segment
		}
		found, _, err := b.listKind(kind, 0)
		if err != nil {
			return due, err
		}
		for number := range found {
			if number > last {
				continue
			}
			key := blockstore.Name{Kind: kind, Number: number}.String()
			at, retired := b.retired.dueAt(key)
			if !retired && kind != blockstore.Journal {
				b.retired.add(key)
				at, _ = b.retired.dueAt(key)
			}
			if at.After(due) {
				due = at
			}
		}
	}
	return due, nil
}

// dueAt returns when the grace time of an object ends, if it is retired.
func (r *retiredObjects) dueAt(key string) (at time.Time, retired bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	since, retired := r.retiredAt[key]
	if !retired {
		return at, false
	}
	return time.UnixMilli(since).Add(r.grace), true
}

// ForgetBefore empties this machine's caches of the store if they may have anything from before a generation of the master key. That
// includes the folders of earlier processes, but not those that other processes are using.
//
// The caller's own index is removed too, unless keepIndex says that it is open and has been sealed anew.
func (b *Bucket) ForgetBefore(generation uint32, keepIndex bool) error {
	own := b.local.locked.File
	if generationOf(own) >= generation {
		return nil
	}
	b.downloads.awaitPending()
	b.local.cache.drop()
	if !keepIndex {
		if err := removeWithPrefixes(own, "index."); err != nil {
			return err
		}
	}
	if err := errors.Join(b.local.cache.syncEmptied(), b.local.forgetInUnusedFolders(generation)); err != nil {
		return err
	}
	return writeGeneration(own, generation)
}

func (l *localFolder) forgetInUnusedFolders(generation uint32) error {
	names, err := namesInFolder(l.store.File)
	if err != nil {
		return err
	}
	for _, name := range names {
		dir, err := storefile.OpenDirectory(l.store.File, name, false)
		if err != nil {
			continue // gpufs did not make it
		}
		if generationOf(dir) < generation && unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			if err = removeWithPrefixes(dir, "index.", "cache"); err == nil {
				err = writeGeneration(dir, generation)
			}
		}
		if err = errors.Join(err, dir.Close()); err != nil {
			return err
		}
	}
	return nil
}

// namesInFolder lists a directory from its start, and leaves the position of its descriptor alone.
func namesInFolder(dir *os.File) ([]string, error) {
	again, err := storefile.OpenDirectory(dir, ".", false)
	if err != nil {
		return nil, err
	}
	names, err := again.Readdirnames(-1)
	return names, errors.Join(err, again.Close())
}

func removeWithPrefixes(dir *os.File, prefixes ...string) error {
	names, err := namesInFolder(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		if !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			continue
		}
		if err := storefile.Remove(dir, name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return dir.Sync()
}

func generationOf(dir *os.File) uint32 {
	file, err := storefile.Open(dir, generationFile, os.O_RDONLY)
	if err != nil {
		return 1
	}
	defer func() { _ = file.Close() }() // nothing was written
	text, _ := io.ReadAll(io.LimitReader(file, 16))
	generation, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 32)
	if err != nil {
		return 1
	}
	return uint32(generation)
}

// writeGeneration needs no flush. If the file is lost, the folder is merely emptied again.
func writeGeneration(dir *os.File, generation uint32) error {
	file, err := storefile.Create(dir, generationFile)
	if err != nil {
		return err
	}
	_, err = file.WriteString(strconv.FormatUint(uint64(generation), 10) + "\n")
	return errors.Join(err, file.Close())
}

// awaitPending waits for the downloads that are in progress, so that none of them fills the cache later.
func (d *downloads) awaitPending() {
	d.mu.Lock()
	pending := maps.Clone(d.pending)
	d.mu.Unlock()
	for key, download := range pending {
		<-download.ready
		for d.isBeingCached(key) {
			time.Sleep(time.Millisecond)
		}
	}
}

// syncEmptied makes the truncation of the cache's files durable.
func (c *cache) syncEmptied() (err error) {
	for _, file := range c.data {
		err = errors.Join(err, file.Sync())
	}
	return err
}

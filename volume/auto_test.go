package volume

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

func (r *rig) setSwitch(ino Ino, key, value string) {
	require.NoError(r.t, r.SetXattr(ino, "user.gpufs."+key, []byte(value), XattrOptions{}))
}

// runAuto does all the work of delta=auto and dedup=auto, and returns the stored bytes.
func (r *rig) runAuto() int64 {
	r.auto.QuietTime = 0
	require.NoError(r.t, r.auto.Run(background))
	require.Zero(r.t, r.Activity().PendingFiles)
	return r.txn.State().StoredBytes
}

// inoAt returns the inode at a path, and makes the directories on it that are missing.
func (r *rig) inoAt(path string) Ino {
	ino := Root
	for name := range strings.SplitSeq(path, "/") {
		attr, err := r.Lookup(ino, name)
		if err != nil {
			attr, err = r.Create(ino, name, NewFile{Mode: syscall.S_IFDIR | 0o755})
		}
		require.NoError(r.t, err)
		r.Forget(attr.Ino, 1)
		ino = attr.Ino
	}
	return ino
}

// putAt creates a file at a path, and does not commit.
func (r *rig) putAt(path string, data []byte) Ino {
	dir, slash := Root, strings.LastIndex(path, "/")
	if slash >= 0 {
		dir = r.inoAt(path[:slash])
	}
	attr, err := r.Create(dir, path[slash+1:], NewFile{Mode: syscall.S_IFREG | 0o644})
	require.NoError(r.t, err)
	defer r.Forget(attr.Ino, 1)
	file, err := r.OpenFile(attr.Ino)
	require.NoError(r.t, err)
	defer file.Close()
	require.NoError(r.t, file.WriteAt(data, 0))
	return attr.Ino
}

func TestAutoDedupWaitsForTheLastWriterAndForAName(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 3*testBlock)
	r.setSwitch(Root, "dedup", "AUTO")
	r.put("first", data)
	one := r.runAuto()

	attr, err := r.CreateUnnamed(Root, NewFile{Mode: syscall.S_IFREG | 0o644})
	require.NoError(t, err)
	var writers [2]*File
	for i := range writers {
		writers[i], err = r.OpenFile(attr.Ino)
		require.NoError(t, err)
		require.NoError(t, writers[i].WriteAt(data, 0))
	}
	_, err = r.Link(attr.Ino, Root, "second")
	require.NoError(t, err)
	writers[0].Close()
	require.NoError(t, r.Sync())
	require.Equal(t, 2*one, r.runAuto())

	require.NoError(t, r.Remove(Root, "second", false))
	writers[1].Close()
	require.Equal(t, 2*one, r.runAuto())
	_, err = r.Link(attr.Ino, Root, "second")
	require.NoError(t, err)
	require.Equal(t, one, r.runAuto())
	r.requireHas("second", data)
	r.requireClean()
}

func TestAutoDedupRemembersPendingFilesAfterACrash(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 3*testBlock)
	r.putAt("in/first", data)
	r.setSwitch(r.inoAt("in"), "dedup", "auto")
	one := r.runAuto()
	r.remount()
	require.Zero(t, r.Activity().PendingFiles)

	r.putAt("in/closed", data)
	r.putAt("moved/deep/file", data)
	r.putAt("outside", data)
	require.Equal(t, 3*one, r.runAuto())
	require.NoError(t, r.Rename(Root, "moved", r.inoAt("in"), "moved", RenameOptions{}))
	open, err := r.OpenFile(r.putAt("in/open", nil))
	require.NoError(t, err)
	require.NoError(t, open.WriteAt(data, 0))
	require.NoError(t, open.Sync())
	r.kill()
	r.open()
	require.Equal(t, 2*one, r.runAuto())

	commits := r.Activity().Commits
	r.runAuto()
	require.Equal(t, commits, r.Activity().Commits)
	names, err := r.XattrNames(Root)
	require.NoError(t, err)
	require.Empty(t, names)
	r.requireClean()
}

func TestAutoWorkCanBePaused(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, testBlock)
	r.setSwitch(Root, "dedup", "auto")
	r.put("a", data)
	r.put("b", data)
	paused, commits := true, r.Activity().Commits
	r.private().PauseAutoWhile(func() bool { return paused })
	require.ErrorContains(t, r.auto.Run(background), "read-only")
	require.Equal(t, commits, r.Activity().Commits)
	paused = false
	require.EqualValues(t, len(data), r.runAuto())
}

func TestAutoDedupFindsABlockWhoseKnownFilesAreGone(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 3*testBlock)
	r.setSwitch(Root, "dedup", "auto")
	for _, name := range []string{"oldest", "middle", "newest"} {
		r.put(name, data)
	}
	one := r.runAuto()
	require.NoError(t, r.Remove(Root, "oldest", false))
	require.NoError(t, r.Remove(Root, "newest", false))
	r.put("again", data)
	require.Equal(t, one, r.runAuto())
}

func TestAutoDedupKeepsOwnersAndExcludedFilesApart(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 3*testBlock)
	r.setSwitch(Root, "dedup", "auto")
	first := r.putAt("first", data)
	one := r.runAuto()
	chown := func(ino Ino) {
		_, err := r.SetAttr(ino, AttrChange{UID: new(uint32(7))})
		require.NoError(t, err)
	}
	// The table still has the block under its old owner.
	chown(first)
	second := r.putAt("second", data)
	r.setSwitch(r.inoAt("off"), "dedup", "off")
	chown(r.putAt("off/third", data))
	require.Equal(t, 3*one, r.runAuto())
	chown(second)
	require.Equal(t, 2*one, r.runAuto())
	require.NoError(t, r.RemoveXattr(r.inoAt("off"), "user.gpufs.dedup"))
	require.Equal(t, one, r.runAuto())
}

func TestAutoDedupComparesBlocksWithEqualChecksums(t *testing.T) {
	r := openRig(t)
	r.setSwitch(Root, "dedup", "auto")
	a := sample.Random.Make(1, testBlock)
	b := slices.Clone(a)
	// Adding the checksum's polynomial leaves the checksum as it is.
	for i, bits := range []byte{0xf1, 0x76, 0xec, 0x05, 0x01} {
		b[100+i] ^= bits
	}
	require.Equal(t, codec.Checksum(a), codec.Checksum(b))
	r.put("a", a)
	r.put("b", b)
	require.EqualValues(t, 2*testBlock, r.runAuto())
	r.requireHas("a", a)
	r.requireHas("b", b)
}

func TestAutoDedupFollowsFilesThatOutgrowItsTable(t *testing.T) {
	r, data := openRig(t), sample.Random.Make(1, 1000*testBlock)
	r.dedup.TableSize = 200
	r.setSwitch(Root, "dedup", "auto")
	for i := range 3 {
		r.put(fmt.Sprint(i), data)
		require.Less(t, r.runAuto(), int64(len(data))*110/100)
	}
	r.requireHas("2", data)
	r.requireClean()
}

func TestAutoDedupMissesNothingWhileFilesChange(t *testing.T) {
	const writers, rounds = 4, 40
	r := newRig(t, memdisk.New(64<<20))
	r.options.manual = false
	r.open()
	r.auto.QuietTime = time.Millisecond
	r.setSwitch(Root, "dedup", "auto")
	content := func(round int) []byte { return sample.Random.Make(uint64(round), 3*testBlock) }
	var running sync.WaitGroup
	var failures [writers]error
	for writer := range writers {
		running.Go(func() {
			name := fmt.Sprint(writer)
			for round := 0; round < rounds && failures[writer] == nil; round++ {
				if round%2 == writer%2 {
					failures[writer] = r.write(name, 0, content(round))
				} else {
					writeErr := r.write(name+".new", 0, content(round))
					failures[writer] = errors.Join(writeErr, r.Rename(Root, name+".new", Root, name, RenameOptions{}))
				}
				time.Sleep(time.Millisecond)
			}
		})
	}
	running.Wait()
	require.NoError(t, errors.Join(failures[:]...))
	require.Eventually(t, func() bool { return r.Activity().PendingFiles == 0 }, time.Minute, time.Millisecond)
	require.NoError(t, r.Settle())
	require.EqualValues(t, 3*testBlock, r.txn.State().StoredBytes)
	for writer := range writers {
		r.requireHas(fmt.Sprint(writer), content(rounds-1))
	}
	r.requireClean()
}

package volume

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// A deleted file keeps its room for a moment if it is large, or if the kernel's FORGET comes after the program's next call.
func TestEveryChangeGetsTheRoomOfAFileThatWasJustDeleted(t *testing.T) {
	const user, size = 1000, 20 * testBlock
	owned := NewFile{Mode: syscall.S_IFREG, UID: user}
	changes := map[string]func(r *rig, other Ino) error{
		"create": func(r *rig, _ Ino) error {
			_, err := r.Create(Root, "next", owned)
			return err
		},
		"create unnamed": func(r *rig, _ Ino) error {
			_, err := r.CreateUnnamed(Root, owned)
			return err
		},
		"chown": func(r *rig, other Ino) error {
			_, err := r.SetAttr(other, AttrChange{UID: new(uint32(user))})
			return err
		},
	}
	for name, change := range changes {
		for _, forgetsLate := range []bool{false, true} {
			r := newRig(t, memdisk.New(64<<20))
			r.options.manual, r.options.reclaimStep = !forgetsLate, 2
			r.open()
			require.NoError(t, r.private().EnableFeatures(features.All()))
			require.NoError(t, r.private().SetQuota(quota.Key{Kind: quota.User, ID: user}, quota.Change{Files: new(int64(1))}))
			other, err := r.Create(Root, "other", NewFile{Mode: syscall.S_IFREG})
			require.NoError(t, err)
			large, err := r.Create(Root, "large", owned)
			require.NoError(t, err)
			r.put("large", sample.Text.Make(1, size))
			require.NoError(t, r.Sync())
			require.Equal(t, Errno(syscall.EDQUOT), change(r, other.Ino), name)

			require.NoError(t, r.Remove(Root, "large", false))
			var kernel sync.WaitGroup
			if forgetsLate {
				kernel.Go(func() {
					time.Sleep(10 * time.Millisecond)
					r.Forget(large.Ino, 1)
				})
			} else {
				r.Forget(large.Ino, 1)
			}
			require.NoError(t, change(r, other.Ino), "%s, forgets late: %v", name, forgetsLate)
			kernel.Wait()
			require.NoError(t, r.Close())
		}
	}
}

// The kernel writes the pages of a mapping back in any order.
func TestScatteredWritesToAPreallocatedFileTakeNoMoreRoom(t *testing.T) {
	const size, page = 8 * testBlock, 4 << 10
	r := openRig(t)
	require.NoError(t, r.private().EnableFeatures(features.All()))
	key := quota.Key{Kind: quota.Directory, ID: uint64(Root)}
	require.NoError(t, r.private().SetQuota(key, quota.Change{Bytes: new(int64(size + page))}))
	require.NoError(t, r.withFile("file", func(f *File) error {
		require.NoError(t, f.Allocate(0, size, true))
		for end := int64(testBlock); end <= size; end += testBlock {
			require.NoError(t, f.WriteAt([]byte{1}, end-2))
		}
		return nil
	}))
	status, err := r.private().Quota(key)
	require.NoError(t, err)
	require.EqualValues(t, size, status.Used.Bytes)
	r.put("other", sample.Text.Make(1, page))
}

package volume

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/testkit/memdisk"
	"github.com/gpufs/gpufs/internal/txn"
)

const (
	errNotPermitted = Errno(syscall.EPERM)
	errNotSupported = Errno(syscall.EOPNOTSUPP)
)

func (r *rig) loggedFeatures() features.Set {
	logged, err := r.txn.Index.Durable().Features()
	require.NoError(r.t, err)
	return features.Set(logged)
}

func (r *rig) rootFlags() Flags {
	root, err := r.Attr(Root)
	require.NoError(r.t, err)
	return root.Flags
}

func TestPowerCutWhileAFeatureIsEnabled(t *testing.T) {
	r := openRig(t)
	r.put("file", []byte("data"))
	r.remount()
	indexFile, err := os.ReadFile(r.store.IndexPath)
	require.NoError(t, err)

	type moment struct {
		image        memdisk.Image
		acknowledged bool
	}
	var moments []moment
	acknowledged := false
	r.disk.Before(func(_ memdisk.Op, _ blockstore.Name, image func() memdisk.Image) error {
		moments = append(moments, moment{image(), acknowledged})
		return nil
	})
	require.NoError(t, r.private().EnableFeatures(features.All()))
	acknowledged = true
	require.NoError(t, r.SetFlags(Root, AppendOnly))
	r.close()

	// Each state says whether the superblock has the feature, whether the log has it, and whether it is in use.
	states := map[[3]bool]bool{}
	after, random := newRig(t, nil), rand.New(rand.NewPCG(1, 2))
	for _, m := range moments {
		for range 10 {
			after.disk = m.image.AfterPowerCut(random)
			after.store.Disk, after.options.ReadOnly = after.disk, true
			require.NoError(t, os.WriteFile(after.store.IndexPath, indexFile, 0o600))
			after.open()
			inSuperblock, inLog := !after.disk.Features().Empty(), !after.loggedFeatures().Empty()
			states[[3]bool{inSuperblock, inLog, after.rootFlags() != 0}] = true
			require.True(t, inLog || !m.acknowledged)
			after.kill()

			// The next writer finishes what was begun, and begins nothing.
			after.options.ReadOnly = false
			after.open()
			require.Equal(t, after.disk.Features(), after.loggedFeatures())
			require.Equal(t, inSuperblock, !after.private().Features().Empty())
			require.NoError(t, after.private().EnableFeatures(features.All()))
			require.NoError(t, after.SetFlags(Root, Immutable))
			after.requireHas("file", []byte("data"))
			after.requireClean()
			after.kill()
		}
	}
	require.Equal(t, map[[3]bool]bool{{}: true, {true}: true, {true, true}: true, {true, true, true}: true}, states)
}

func TestAFeatureIsNotUsedIfEnablingFails(t *testing.T) {
	for _, cause := range []error{syscall.EIO, syscall.ENOSPC} {
		r := openRig(t)
		r.disk.Before(func(op memdisk.Op, _ blockstore.Name, _ func() memdisk.Image) error {
			return refusal(op == memdisk.WriteSuperblock, cause)
		})
		require.ErrorContains(t, r.private().EnableFeatures(features.All()), cause.Error())
		require.Equal(t, errNotSupported, r.SetFlags(Root, Immutable))
		require.True(t, r.loggedFeatures().Empty())

		r.disk.Before(nil)
		require.NoError(t, errors.Join(r.private().EnableFeatures(features.All()), r.SetFlags(Root, Immutable)))
	}
}

func TestAWriterPutsLoggedFeaturesBackInTheSuperblock(t *testing.T) {
	r := openRig(t)
	require.NoError(t, r.private().EnableFeatures(features.All()))
	r.close()
	require.NoError(t, r.disk.WriteFeatures(blockstore.Features(features.Set{})))
	r.open()
	require.Equal(t, features.All(), r.disk.Features())
}

// In a bucket, the last writer can enable a feature after the next one has read the superblock.
func TestAWriterRefusesAFeatureThatOnlyTheLogHas(t *testing.T) {
	r := openRig(t)
	commit := r.txn.LastCommit() + 1
	batch := r.txn.Index.NewBatch(commit, commit)
	batch.SetFeatures(index.Features(features.Of(features.Feature{Bit: 41, Class: features.ReadCompatible, Name: "colours"})))
	_, err := r.txn.Log.Append(r.txn.Position(), batch.Parts(), nil)
	require.NoError(t, err)
	r.kill()

	err = r.tryOpen()
	require.ErrorIs(t, err, features.ErrUnknown)
	require.ErrorContains(t, err, "the feature colours")
	r.options.ReadOnly = true
	r.open()
	_, err = r.Check(noProgress)
	require.ErrorContains(t, err, "the feature colours")
}

func TestFlagsCanBeClearedOnAFullDisk(t *testing.T) {
	r := openRig(t)
	r.put("file", []byte("data"))
	require.NoError(t, errors.Join(r.private().EnableFeatures(features.All()), r.SetFlags(Root, Immutable), r.Sync()))
	r.disk.SetNeighbour(true)
	for r.write("file", 0, []byte("data")) == nil {
		require.NoError(t, r.Sync())
	}
	require.NoError(t, errors.Join(r.SetFlags(Root, 0), r.Remove(Root, "file", false), r.Sync()))
}

func TestEnablingIsFinishedThoughItsCallerHasGone(t *testing.T) {
	r := openRig(t)
	ctx, cancel := context.WithCancel(background)
	commit := newStall(t)
	result := inBackground(func() error {
		return r.commit(func(*txn.Edit) error {
			commit.block()
			return nil
		})
	})
	<-commit.reached
	cancel()
	r.disk.Before(func(op memdisk.Op, _ blockstore.Name, _ func() memdisk.Image) error {
		if op == memdisk.WriteSuperblock {
			// The other commit is still running when the log's turn comes, as a rule.
			time.AfterFunc(20*time.Millisecond, commit.end)
		}
		return nil
	})
	require.NoError(t, r.txn.EnableFeatures(ctx, features.All()))
	require.NoError(t, result())
	require.Equal(t, features.All(), r.loggedFeatures())
}

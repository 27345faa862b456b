// Package storecopy copies one store to another, for gpufs copy. Package volume moves the data. This package opens both
// stores, and keeps the source readable at one commit while a daemon goes on writing to it. It holds no shared state.
package storecopy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/interrupt"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// Copy is a copy whose arguments have been checked.
type Copy struct {
	From target.Target
	To   store.Location
	// ToKey is the key that the user has named for the destination. Decrypt allows a plain copy of an encrypted source.
	ToKey   keysource.Source
	Decrypt bool
	// Verify also reads every block of the destination.
	Verify bool
	// Keep, unless it is nil, sets the number of copies that the destination keeps.
	Keep *int
	// DryRun changes nothing, and reports what a copy would do.
	DryRun   bool
	Progress volume.Progress
}

// Report is what a copy did, or would do.
type Report struct {
	volume.CopyReport
	private.CopyDetails
}

// New resolves and checks the names of the source and the destination.
func New(source, destination string) (*Copy, error) {
	from, err := target.Find(source)
	if err != nil {
		return nil, err
	}
	to, err := store.Resolve(destination)
	if err != nil {
		return nil, err
	}
	if from.Daemon != nil && from.Path != from.Mountpoint() {
		return nil, fmt.Errorf("only a whole store can be copied, and %s is part of one; name %s", source, from.Mountpoint())
	}
	if to == from.Store || !to.IsBucket() && target.IsInside(string(to), string(from.Store)) {
		return nil, fmt.Errorf("%s is the source, or inside it; name another place", to)
	}
	if m, mounted, _ := mounttable.Holding(string(to)); mounted && !to.IsBucket() {
		return nil, fmt.Errorf("%s is in a mount, and is not a store; unmount it and name %s, or name a folder outside the mount", to, m.Source)
	}
	return &Copy{From: from, To: to}, nil
}

// Run makes the destination equal to the source. If a signal or an error stops the copy, the next run resumes it.
func (c *Copy) Run(ctx context.Context) (report Report, err error) {
	c.From.Key = c.From.StoreKey().Remembering()
	if c.From.Daemon != nil && !c.From.Daemon.Status.ReadOnly {
		report, err = c.copyFromWriter(ctx)
	} else {
		report, err = c.copyFromStore(ctx)
	}
	if errors.Is(err, volume.ErrNotItsCopy) {
		err = fmt.Errorf("nothing was copied to %s, because %w; copy to a new folder or prefix", c.To, err)
	}
	if errors.Is(err, private.ErrNeedsRetention) {
		err = fmt.Errorf("nothing was copied, because %w; first run gpufs features %s --enable retention, after which an older gpufs "+
			"can only read that store", err, c.To)
	}
	if missing, ok := errors.AsType[*features.MissingError](err); ok {
		err = fmt.Errorf("nothing was copied, because the source has format features that %s lacks (%v); either copy to a new "+
			"folder or prefix, or first run gpufs features %[1]s --enable %[2]v, which makes that store unusable for an older gpufs",
			c.To, missing.Features)
	}
	return report, err
}

// RecordBackup tells the source's daemon, if it has one, that a copy which began at the given time has ended well.
func (c *Copy) RecordBackup(ctx context.Context, began time.Time) error {
	if c.From.Daemon == nil {
		return nil
	}
	// The daemon may have been replaced during the copy.
	from, err := target.Find(c.From.Mountpoint())
	if err != nil || from.Daemon == nil || from.Store != c.From.Store {
		return err
	}
	_, _, err = target.Do(ctx, from.Daemon, api.RecordBackup, api.BackupArgs{Began: began}, nil)
	if api.CodeOf(err) == api.CodeUnknownCommand {
		return nil
	}
	return err
}

// copyFromStore copies a source that no daemon on this machine is writing.
func (c *Copy) copyFromStore(ctx context.Context) (report Report, err error) {
	err = c.From.WithStore(false, func(source target.Offline) error {
		return source.WithVolume(func(v *volume.Volume) error {
			return c.withDestination(source.Superblock.BlockSize, private.VolumeOf(v).Features(), func(destination target.Offline) (err error) {
				report, err = c.copyVolume(ctx, v, destination, nil)
				return err
			})
		})
	})
	return report, err
}

// copyFromWriter asks the source's daemon to keep the segments that the copy needs. Until the copy has opened the source, the
// daemon must keep them all and can free no space. So the destination, which may take long to open, is opened before that.
func (c *Copy) copyFromWriter(ctx context.Context) (report Report, err error) {
	enabled, err := c.featuresOfWriter(ctx)
	if err == nil {
		err = c.checkWritersKey(enabled)
	}
	if err != nil {
		return report, err
	}
	err = c.withDestination(c.From.Daemon.Status.Usage.BlockSize, enabled, func(destination target.Offline) error {
		done := target.ExplainStall(ctx, c.From.Daemon)
		hold, err := c.From.Daemon.Hold(ctx)
		done()
		if err != nil {
			return err
		}
		defer hold.Release()
		return c.withVolumeBesideWriter(func(v *volume.Volume) (err error) {
			report, err = c.copyVolume(ctx, v, destination, func(segments []uint64) error {
				hold.KeepOnly(segments)
				return nil
			})
			if hold.HasEnded() && err != nil {
				err = errors.Join(err, errors.New("the source's daemon has restarted or exited during the copy; run the copy again to resume it"))
			}
			return err
		})
	})
	return report, err
}

// featuresOfWriter asks the source's daemon for the format features of its store.
func (c *Copy) featuresOfWriter(ctx context.Context) (enabled features.Set, err error) {
	list, err := c.From.Features(ctx)
	if api.CodeOf(err) == api.CodeUnknownCommand {
		// A daemon from before format features has a store without any.
		return enabled, nil
	}
	for _, listed := range list.Features {
		if !listed.Enabled {
			continue
		}
		one, ok := features.Named(listed.Name)
		if !ok {
			return enabled, features.Unknown("the feature " + listed.Name)
		}
		enabled = enabled.Union(features.Of(one))
	}
	return enabled, err
}

// withVolumeBesideWriter opens the source while a daemon has it open for writing. For a folder, whose index file the daemon
// has locked, it builds a temporary index from the store's log.
func (c *Copy) withVolumeBesideWriter(use func(*volume.Volume) error) error {
	if c.From.Store.AllowsReadersBesideWriter() {
		return c.From.WithVolume(false, use)
	}
	scratch, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "gpufs-copy")
	if err != nil {
		return fmt.Errorf("%w; set TMPDIR to a folder with room for the index", err)
	}
	opened, err := store.OpenBesideWriter(c.From.Store, filepath.Join(scratch, "index.db"))
	if err == nil {
		err = target.Use(opened, false, func(source target.Offline) error {
			if err := storeopen.Unlock(opened, c.From.Key); err != nil {
				return err
			}
			return source.WithVolume(func(v *volume.Volume) error {
				// The index stays open after its name is removed, so a copy that is killed leaves nothing behind.
				return errors.Join(os.RemoveAll(scratch), use(v))
			})
		})
	}
	return errors.Join(err, os.RemoveAll(scratch))
}

// withDestination opens the destination for the duration of a call. It creates a missing one with the source's block size and
// format features, except in a dry run, which then gets no store.
func (c *Copy) withDestination(blockSize int, enabled features.Set, use func(target.Offline) error) error {
	if err := enabled.CheckKnown(); err != nil {
		return fmt.Errorf("cannot copy store %s: %w", c.From.Store, err)
	}
	options := storeopen.CommandOptions(os.Stderr)
	key := c.destinationKey(enabled.Has(features.Encryption))
	opened, err := c.openDestination(key, options)
	if errors.Is(err, store.ErrVacant) {
		if c.DryRun {
			return use(target.Offline{Options: volume.Options{Setting: codec.Default()}})
		}
		if c.Keep != nil && *c.Keep > 0 {
			enabled = enabled.Union(features.Of(features.Retention))
		}
		opened, err = c.createDestination(blockSize, enabled, key, options)
	}
	if err != nil {
		return err
	}
	return target.Use(opened, !c.DryRun, use)
}

// copyVolume copies an open source. Only during this step does a signal stop the copy in order; before it, there is no work
// to save, and a signal ends the process at once.
func (c *Copy) copyVolume(ctx context.Context, source *volume.Volume, destination target.Offline, stillNeeds func([]uint64) error) (report Report, err error) {
	if !c.DryRun {
		var stop func()
		ctx, stop = interrupt.Context(ctx)
		defer stop()
	}
	progress := func(done, total int64) error {
		if ctx.Err() != nil {
			return errors.New("the copy was cut short; run it again to resume it")
		}
		return c.Progress(done, total)
	}
	options := volume.CopyOptions{Verify: c.Verify, Progress: progress}
	private.VolumeOf(source).ConfigureCopy(private.CopyConfig{StillNeeds: stillNeeds, Keep: c.Keep, DryRun: c.DryRun, Details: &report.CopyDetails})
	var to volume.Store
	switch {
	case !c.DryRun:
		to, err = storeopen.ForWriter(destination.Opened)
	case destination.Opened != nil:
		to = storeopen.ForVolume(destination.Opened)
	}
	if err != nil {
		return report, err
	}
	report.CopyReport, err = volume.CopyWith(source, to, destination.Options, options)
	if err != nil || c.DryRun || destination.SuperblockIsWhole() {
		return report, err
	}
	report.Mended = append(report.Mended, target.SuperblockRepaired)
	return report, destination.MendSuperblock()
}

package target

import (
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/store/bucket"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/volume"
)

// offlineMemory is the memory budget of a volume that a command opens.
const offlineMemory = 256 << 20

// SuperblockRepaired is how a report says that a command has rewritten the superblock.
const SuperblockRepaired = "rewrote the damaged copy of the superblock"

var errNoTarget = errors.New("neither in a gpufs mount nor a gpufs store")

// Offline is a store that this command has opened itself, without a daemon.
type Offline struct {
	*store.Opened
	// Options are those to open the store's volume with. They compress on the CPU, and log nothing.
	Options volume.Options
	// backup is nil, or is what a writable volume heals from.
	backup *private.Backup
}

// Use calls a function with an open store, and closes the store afterwards.
func Use(opened *store.Opened, writable bool, use func(Offline) error) error {
	memory, err := volume.NewMemory(offlineMemory)
	if err == nil {
		err = use(Offline{Opened: opened, Options: volume.Options{
			Engine: codec.CPU{}, Setting: codec.Default(), Memory: memory, Log: slog.New(slog.DiscardHandler), ReadOnly: !writable,
		}})
	}
	return errors.Join(err, opened.Close())
}

// WithVolume opens the store's volume for the duration of a call. It shows the warnings of recovery to the user.
func (o Offline) WithVolume(use func(*volume.Volume) error) error {
	warnings := storeopen.NewWarnings(func(message string) { human.Tell(os.Stderr, "warning: "+message) })
	options := o.Options
	options.Log = slog.New(warnings)
	v, err := o.openVolume(options)
	warnings.Stop()
	if err != nil {
		return fmt.Errorf("cannot open store %s: %w", o.Location, err)
	}
	return errors.Join(use(v), v.Close())
}

func (o Offline) openVolume(options volume.Options) (*volume.Volume, error) {
	if options.ReadOnly {
		return volume.Open(storeopen.ForVolume(o.Opened), options)
	}
	capped, err := storeopen.ForWriter(o.Opened)
	if err != nil {
		return nil, err
	}
	private.SetBackup(&capped, o.backup)
	return volume.Open(capped, options)
}

// WithStore opens the target's store in this process for the duration of a call.
func (t Target) WithStore(writable bool, use func(Offline) error) error {
	return t.withStore(writable, storeopen.CommandOptions(os.Stderr), use)
}

func (t Target) withStore(writable bool, options bucket.Options, use func(Offline) error) error {
	opened, err := storeopen.OpenUnlocked(t.Store, writable, options, t.StoreKey())
	if err != nil {
		return t.explainNoStore(err)
	}
	return Use(opened, writable, use)
}

func (t Target) explainNoStore(err error) error {
	if errors.Is(err, blockstore.ErrNoStore) && !t.Store.IsBucket() {
		if daemon, err := control.ForMountpoint(string(t.Store)); err == nil && daemon.Status.State == api.Finishing {
			return errors.New(daemon.WhatItStillStores())
		}
		return fmt.Errorf("%s is %w; gpufs stats lists the mounts", t.Store, errNoTarget)
	}
	return err
}

// WithVolume opens the target's store and volume in this process for the duration of a call.
func (t Target) WithVolume(writable bool, use func(*volume.Volume) error) error {
	return t.WithStore(writable, func(o Offline) error { return o.WithVolume(use) })
}

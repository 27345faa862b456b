package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/fs"
	"github.com/gpufs/gpufs/gpu"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/engine"
	"github.com/gpufs/gpufs/internal/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// daemon serves one mount.
type daemon struct {
	store, mountpoint string
	defaultStore      bool
	options           mountOptions
	background        bool
	user              io.Writer // whoever waits for the mount

	logs   logSink
	log    *slog.Logger
	folder *blockstore.Folder
	memory *volume.Memory
	engine *engine.Engine
	volume *volume.Volume
	server *fs.Server
	mount  mounttable.Mount

	// Commands hold inUse shared while they use the volume. Closing it takes it for good.
	inUse     sync.RWMutex
	finishing atomic.Bool
	closed    chan struct{}
	outcome   error // set before closed is
}

func (d *daemon) run(ready func()) error {
	d.log, d.closed = slog.New(slog.NewTextHandler(&d.logs, nil)), make(chan struct{})
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE, syscall.SIGXFSZ)

	if err := d.start(); err != nil {
		return err
	}
	commands, err := control.Listen(d.mount.Device, d.store, d.handle)
	if err != nil {
		return errors.Join(err, d.stop())
	}
	d.log.Info("mounted", "store", d.store, "mountpoint", d.mountpoint, "pid", os.Getpid())
	ready()

	select {
	case <-d.server.Done():
		d.outcome = d.close()
	case received := <-signals:
		d.log.Info("unmounting", "signal", received.String())
		d.outcome = d.stop()
	}
	if d.outcome != nil {
		d.log.Error("unmounted, but not all was stored", "error", d.outcome)
	} else {
		d.log.Info("unmounted")
	}
	close(d.closed)
	commands.Drain()
	return d.outcome
}

// start checks all that it can before it changes anything.
func (d *daemon) start() error {
	hidesFiles, err := d.checkMountpoint()
	if err != nil {
		return err
	}
	if err := fs.Probe(); err != nil {
		return err
	}
	creating := blockstore.IsVacant(d.store) && !d.options.readOnly()
	if !creating {
		if d.folder, err = openFolder(d.store, !d.options.readOnly()); err != nil {
			return err
		}
		if asked, has := d.options.blockSize, d.folder.Superblock.BlockSize; asked != 0 && asked != has {
			return fmt.Errorf("store %s was made with block_size=%dK, which cannot change; leave the option out", d.store, has>>10)
		}
	}
	if d.memory, err = volume.NewMemory(d.options.memory); err != nil {
		return err
	}
	if err := d.startEngine(); err != nil {
		return err
	}

	_, statErr := os.Stat(d.store)
	if creating {
		if d.folder, err = blockstore.CreateFolder(d.store, cmp.Or(d.options.blockSize, codec.MaxBlockSize)); err != nil {
			return err
		}
	}
	if err := d.serve(); err != nil {
		if creating {
			discardStore(d.store, statErr != nil)
		}
		return err
	}
	if d.defaultStore {
		tell(d.user, "the store is "+d.store)
	}
	if hidesFiles {
		tell(d.user, "warning: "+d.mountpoint+" has files, which are hidden while it is mounted")
	}
	return nil
}

func (d *daemon) startEngine() (err error) {
	if d.options.engine == "cpu" {
		d.engine = engine.CPUOnly()
		return nil
	}
	d.engine, err = engine.Start(func() (engine.Device, error) {
		return gpu.Open(gpu.Options{Device: d.options.device, Memory: d.options.gpuMemory, Pinned: d.memory.WriteBuffers()})
	}, d.log)
	if err != nil && d.options.engine == "gpu" {
		return fmt.Errorf("engine=gpu needs a GPU, but %w; mount with engine=auto or engine=cpu", err)
	} else if err != nil {
		d.log.Info("compressing on the CPU", "reason", err)
	}
	return nil
}

func (d *daemon) serve() (err error) {
	d.volume, err = volume.Open(volume.StoreIn(d.folder), volume.Options{
		Engine: d.engine, Setting: d.options.setting, Memory: d.memory, Log: d.log, ReadOnly: d.options.readOnly(),
	})
	if err != nil {
		return fmt.Errorf("cannot open store %s: %w", d.store, err)
	}
	d.server, err = fs.Mount(d.volume, d.mountpoint, fs.Options{
		Source: d.store, IO: d.options.io, AllowOther: d.options.allowOther, Flags: d.options.flags, Log: d.log,
	})
	if err != nil {
		return errors.Join(err, d.volume.Close())
	}
	d.logs.open(d)
	d.mount, _, err = mounttable.At(d.mountpoint)
	return err
}

// discardStore removes a store that this process has just made in a vacant folder, and could not mount.
func discardStore(path string, madeFolder bool) {
	// What cannot be removed is a sound, empty store.
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		if entry.Name() != "lost+found" {
			_ = os.RemoveAll(filepath.Join(path, entry.Name()))
		}
	}
	if madeFolder {
		_ = os.Remove(path)
	}
}

// stop unmounts, even if the mount is busy, and makes everything durable.
func (d *daemon) stop() error {
	m, found, err := mounttable.At(d.mountpoint)
	if err == nil && found && m.Device == d.mount.Device {
		if err = m.Unmount(); err != nil {
			d.log.Warn("detaching the mount", "reason", err)
			writeDirtyPages(m.Point)
			err = m.Detach()
		}
	}
	select {
	case <-d.server.Done():
		return errors.Join(err, d.close())
	case <-time.After(time.Second):
		d.finishing.Store(true)
		return errors.Join(err, d.volume.Freeze())
	}
}

// writeDirtyPages has the kernel send the daemon what was written through shared mappings, if it can.
func writeDirtyPages(mountpoint string) {
	if root, err := os.Open(mountpoint); err == nil {
		_ = errors.Join(unix.Syncfs(int(root.Fd())), root.Close())
	}
}

// close leaves the GPU to the end of the process, so that it never waits for the driver.
func (d *daemon) close() error {
	d.finishing.Store(true)
	d.volume.Interrupt()
	d.inUse.Lock()
	return errors.Join(d.volume.Close(), d.folder.Close())
}

var errFinishing = errors.New("it has been unmounted; try again")

func (d *daemon) handle(command control.Command, progress func(done, total int64) error) (reply control.Reply, err error) {
	if command == control.AwaitExit {
		<-d.closed
		return reply, d.outcome
	}
	reply.Status = control.Status{
		PID: os.Getpid(), Mountpoint: d.mountpoint, Store: d.store, Log: d.logs.place(), Device: d.mount.Device,
		ReadOnly: d.options.readOnly(), Codec: d.options.setting.Codec.String(), Level: d.options.setting.Level,
	}
	if reply.Status.Finishing = d.finishing.Load() || !d.inUse.TryRLock(); reply.Status.Finishing {
		if command != control.Describe {
			err = errFinishing
		}
		return reply, err
	}
	defer d.inUse.RUnlock()

	switch command {
	case control.Describe:
	case control.Sync:
		err = d.volume.Settle()
	case control.Compact:
		err = d.volume.Compact()
	case control.Check:
		reply.Report, err = checkFolder(d.folder, func() (volume.Report, error) { return d.volume.Check(progress) })
	default:
		err = fmt.Errorf("the daemon does not know the command %q; mount again with this gpufs", command)
	}
	if failure := d.volume.Failure(); failure != nil {
		reply.Status.Failure = failure.Error()
	}
	usage, usageErr := d.volume.Usage()
	reply.Status.Usage, reply.Status.Engine = usage, d.engine.Status()
	return reply, errors.Join(err, usageErr)
}

package private

import (
	"context"
	"os"

	"github.com/gpufs/gpufs/internal/sys/measure"
)

// Package fs sets these.
var (
	// ServerOf takes an *fs.Server.
	ServerOf func(PublicServer) Server
	// Adopt serves a mount that another process has served with the same kept memory, until it drained the mount or died. It takes
	// a *volume.Volume and an fs.Options, and takes over the files, which are that server's Devices. The mount keeps its source,
	// AllowOther and the size of its requests, whatever the options say.
	Adopt func(v interface{ Freeze() error }, files []*os.File, options any) (Server, error)
)

// PublicServer has the methods that fs.Server exports and documents.
type PublicServer interface {
	Done() <-chan struct{}
	WriteDirtyPages()
	SnapshotChanged(name string)
}

// Server has all operations of an fs.Server.
type Server interface {
	PublicServer

	// SetFlags gives the server the mount's new flags after a remount, because the kernel does not pass them on. The flags are
	// the same as in fs.Options.Flags.
	SetFlags(flags uintptr)
	// SetSelfService opens .snapshots to all users, or closes it again. An adopted mount stays as it was until the first call.
	SetSelfService(on bool)
	// Requests returns the durations and errors of the requests so far, for the daemon's status. It never waits.
	Requests() measure.RequestCounts
	// Devices returns the mount's descriptors of /dev/fuse, which still belong to the server. A process that holds all of them
	// keeps the mount alive when this one ends, and can pass them to Adopt in the same order.
	Devices() []*os.File
	// Openless reports whether the kernel opens files without asking. Such a mount cannot become writable.
	Openless() bool
	// Drain prepares the mount for another daemon, which calls Adopt. When it returns nil, every request that was read has been
	// answered, and no more are read. The caller then closes the volume and exits, or calls Resume. If Drain fails, as it does
	// when the context ends first, the server goes on serving.
	Drain(ctx context.Context) error
	// Resume serves again after Drain.
	Resume()
	// PrepareToExit is for a process that is about to exit while the filesystem is still in use. It returns once exiting is
	// safe. The kernel's caches are no longer kept up to date from then on.
	PrepareToExit()
}

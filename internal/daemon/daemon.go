package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/gpufs/gpufs/fs"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/metrics"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/engine"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/volume"
)

type daemon struct {
	config Config
	// user receives the messages for whoever is waiting for the start.
	user io.Writer
	// background is set if Spawn started this process.
	background bool

	lifecycle lifecycle
	// ctx ends when the daemon enters the state finishing. The context of each command that uses the volume ends with it.
	ctx       context.Context
	cancelCtx context.CancelFunc

	logSink logSink
	log     *slog.Logger

	// The start sets these, and they never change afterwards.
	store           *store.Opened
	memory          *volume.Memory
	engine          *engine.Engine
	metricsListener net.Listener // nil unless the option metrics is given

	// A restore replaces these. The package comment says who may use them.
	volume *volume.Volume
	server *fs.Server
	mount  mounttable.Mount

	control   control.Server
	restores  chan *restoreRequest
	contents  contentsCache
	storedCap storedCap

	// closed is closed once everything that can be stored is durable. closeErr and hasLoss are set before that.
	closed   chan struct{}
	closeErr error
	hasLoss  bool
}

func newDaemon(config Config, user io.Writer, background bool) *daemon {
	d := &daemon{
		config: config, user: user, background: background,
		restores: make(chan *restoreRequest), contents: newContentsCache(), closed: make(chan struct{}),
	}
	d.ctx, d.cancelCtx = context.WithCancel(context.Background())
	d.registerCommands()
	return d
}

// run is the whole life of a daemon. It calls ready once the mount works and commands are accepted.
func (d *daemon) run(ready func()) error {
	warnings := storeopen.NewWarnings(d.showStartWarning)
	d.log = slog.New(slog.NewMultiHandler(slog.NewTextHandler(&d.logSink, nil), warnings))
	if err := abortOnCrash(); err != nil {
		d.log.Warn("a crash may leave a core file with users' data", "error", err)
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE, syscall.SIGXFSZ)

	if err := d.startUnlessSignalled(signals); err != nil {
		return err
	}
	stopProfile := d.startProfile()
	d.lifecycle.advance(mounting, serving)
	if err := d.listen(); err != nil {
		return errors.Join(err, d.unmountAndClose())
	}
	d.log.Info("mounted", "store", d.config.Store, "mountpoint", d.config.Mountpoint, "pid", os.Getpid())
	d.serveMetrics()
	warnings.Stop()
	ready()
	d.notifySystemd(systemd.SdNotifyReady)

	d.closeErr = d.serve(signals)
	// There is no volume if a restore failed to open it again.
	d.hasLoss = d.volume != nil && d.volume.Loss() != nil
	if d.closeErr != nil {
		d.log.Error("unmounted, but not everything was stored", "error", d.closeErr)
	} else {
		d.log.Info("unmounted")
	}
	stopProfile()
	close(d.closed)
	d.control.Drain()
	return d.closeErr
}

// showStartWarning makes sure that the user sees a warning as soon as it is logged, even if the mount then fails.
func (d *daemon) showStartWarning(message string) {
	if d.background {
		human.Tell(d.user, "warning: "+message)
		return
	}
	// In the foreground the daemon log goes to the user, so it only has to stop buffering. That cannot fail.
	_ = d.logSink.open(false, nil)
}

// listen opens the control socket. A follower does not keep other processes from using its store, so it cannot be found by
// the store's name.
func (d *daemon) listen() error {
	if d.config.Options.ReadOnly() && d.config.Store.AllowsReadersBesideWriter() {
		return d.control.Listen(d.mount, "")
	}
	return d.control.Listen(d.mount, d.config.Store)
}

// notifySystemd does nothing unless this is the main process of a service.
func (d *daemon) notifySystemd(state string) {
	if d.background {
		return
	}
	if _, err := systemd.SdNotify(false, state); err != nil {
		d.log.Warn("systemd cannot be reached", "error", err)
	}
}

func (d *daemon) serveMetrics() {
	if d.metricsListener == nil {
		return
	}
	labels := map[string]string{"mountpoint": human.Escape(d.config.Mountpoint)}
	go func() {
		if err := metrics.Serve(d.metricsListener, labels, d.status, d.log); !errors.Is(err, net.ErrClosed) {
			d.log.Warn("metrics are no longer served", "error", err)
		}
	}()
}

// serve handles the events that change the daemon's state. It returns once the volume is closed.
func (d *daemon) serve(signals <-chan os.Signal) error {
	takenOver := d.store.TakenOver()
	for {
		select {
		case <-takenOver:
			takenOver = nil
			d.volume.Abandon(fmt.Errorf("another writer has taken %s over", d.config.Store))
		case <-d.server.Done():
			d.notifySystemd(systemd.SdNotifyStopping)
			return d.close()
		case received := <-signals:
			d.log.Info("unmounting", "signal", received.String())
			d.notifySystemd(systemd.SdNotifyStopping)
			return d.unmountAndClose()
		case request := <-d.restores:
			if err := d.restore(request); err != nil {
				d.beginFinishing()
				return err
			}
		}
	}
}

// beginFinishing refuses new commands, and cancels those that are running.
func (d *daemon) beginFinishing() {
	d.lifecycle.finish()
	d.cancelCtx()
}

// unmountAndClose unmounts, even if the mount is busy, and makes everything durable.
func (d *daemon) unmountAndClose() error {
	m, found, err := mounttable.At(d.config.Mountpoint)
	if err == nil && found && m.Device == d.mount.Device {
		if err = m.Unmount(); err != nil {
			d.log.Warn("detaching the mount", "reason", err)
			err = m.Detach()
		}
	}
	select {
	case <-d.server.Done():
		return errors.Join(err, d.close())
	case <-time.After(time.Second):
		// A container or an open file still uses the filesystem, so the volume cannot be closed. Its users may have
		// written through a mapping until now.
		d.beginFinishing()
		defer d.server.PrepareToExit()
		d.server.WriteDirtyPages()
		return errors.Join(err, d.volume.Freeze(), d.volume.Loss())
	}
}

// close closes the volume and the store, once the FUSE server is done. It leaves the GPU for the exit of the process to
// release, so that it never waits for the driver.
func (d *daemon) close() error {
	d.beginFinishing()
	if d.metricsListener != nil {
		// The next mount may want the port as soon as it has the store.
		_ = d.metricsListener.Close()
	}
	d.volume.Interrupt()
	if d.volume.Follows() {
		// A follower has nothing to store, so it need not wait for the end of an outage.
		d.store.AbortRequests()
	}
	d.lifecycle.awaitUnused()
	return errors.Join(d.volume.Close(), d.store.Close())
}

package daemon

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/mountopt"
	"github.com/gpufs/gpufs/internal/daemon/supervisor"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/store"
)

// inheritance is what a daemon leaves with the supervisor for the next one, besides open files. That may be of another
// release, so keys are only ever added.
type inheritance struct {
	Store          api.Text   `json:"store"`
	IsDefaultStore bool       `json:"is_default_store"`
	Mountpoint     api.Text   `json:"mountpoint"`
	Options        []api.Text `json:"options"`
	// Background is set if Spawn started the mount.
	Background bool `json:"background"`
	// MountID identifies the mount in a bucket's lease.
	MountID   string `json:"mount_id"`
	TicketKey string `json:"ticket_key"`

	// The fields below are zero for the first daemon.

	// Device is the st_dev of the mount, and Flags are its flags as the last daemon knew them.
	Device uint64  `json:"device"`
	Flags  uintptr `json:"flags"`
	// WasWriter is set if the last daemon had the store open for writing, and HadGPU if it had a working GPU.
	WasWriter bool `json:"was_writer"`
	HadGPU    bool `json:"had_gpu"`
	// StoredMaxSize is the stored cap as the last daemon knew it. It applies if the store's own copy cannot be read.
	StoredMaxSize int64 `json:"stored_max_size"`
	// NextGPURestart is the earliest time for a restart that cures the GPU, and GPURestartDelay is how long after the last one that is.
	NextGPURestart  time.Time     `json:"next_gpu_restart"`
	GPURestartDelay time.Duration `json:"gpu_restart_delay"`
}

// These are the names under which the supervisor holds files. Like the keys above, they never change.
const (
	// readyFile is the pipe to Spawn, which only the first daemon gets.
	readyFile = "ready"
	// secretFile has the user's key, and only the first daemon gets that too. passFile is what later daemons unlock the store with.
	secretFile  = "secret"
	passFile    = "key-pass"
	lockFile    = "store-lock"
	controlFile = "control"
	logFile     = "log"
	tracesFile  = "traces"
	// These prefixes are followed by the descriptor's position, by the listener's address, and by a kept.Name.
	devicePrefix  = "fuse "
	metricsPrefix = "metrics "
	keptPrefix    = "kept "
)

func (i inheritance) config() (Config, error) {
	lists := api.Strings(i.Options)
	options, err := mountopt.Parse(lists)
	return Config{
		Store: store.Location(i.Store), IsDefaultStore: i.IsDefaultStore, Mountpoint: string(i.Mountpoint), Options: options, OptionLists: lists,
	}, err
}

// adopts reports whether this daemon takes over a mount that exists.
func (d *daemon) adopts() bool { return d.link.Cause != "" }

// bequest returns the inheritance of a daemon that follows this one with the same options.
func (d *daemon) bequest() inheritance {
	next := d.inherited
	next.Device, next.Flags = d.mount.Device, d.currentFlags()
	next.WasWriter, next.HadGPU = !d.config.Options.ReadOnly(), d.engine.Status().OnGPU
	next.StoredMaxSize = d.storedCap.bytes.Load()
	return next
}

// bequeath leaves the bequest with the supervisor, which tells it that this daemon is serving.
func (d *daemon) bequeath() error {
	state, err := json.Marshal(d.bequest())
	if err != nil {
		return err
	}
	return d.link.Serving(state)
}

// entrust gives the supervisor all that another daemon needs to take over, and tells it that this one is serving.
func (d *daemon) entrust() error {
	files := supervisor.Files{controlFile: d.control.Socket()}
	for i, device := range d.server.Devices() {
		files[fmt.Sprint(devicePrefix, i)] = device
	}
	for name, file := range d.kept.Files() {
		files[keptPrefix+string(name)] = file
	}
	if lock := d.store.Lock(); lock != nil {
		files[lockFile] = lock
	}
	if d.pass != nil {
		files[passFile] = d.pass
	}
	if d.metricsSocket != nil {
		files[d.metricsFile()] = d.metricsSocket
	}
	if err := d.link.Keep(files); err != nil {
		return fmt.Errorf("cannot pass the mount to its supervisor: %w", err)
	}
	// The connection before a restore may have had one more device.
	d.link.Drop(fmt.Sprint(devicePrefix, len(d.server.Devices())))
	for name, file := range d.link.Files {
		if strings.HasPrefix(name, metricsPrefix) {
			// The option has changed.
			d.link.Drop(name)
			_ = file.Close()
			delete(d.link.Files, name)
		}
	}
	return d.bequeath()
}

// take returns an inherited file, or nil. It then belongs to the caller.
func (d *daemon) take(name string) *os.File {
	defer delete(d.link.Files, name)
	return d.link.Files[name]
}

func (d *daemon) takeDevices() (devices []*os.File) {
	for {
		device := d.take(fmt.Sprint(devicePrefix, len(devices)))
		if device == nil {
			return devices
		}
		devices = append(devices, device)
	}
}

func (d *daemon) takeKeptMemory() (*kept.Memory, error) {
	files := map[kept.Name]*os.File{}
	for name := range d.link.Files {
		if keptName, ok := strings.CutPrefix(name, keptPrefix); ok {
			files[kept.Name(keptName)] = d.take(name)
		}
	}
	return kept.From(files)
}

func (d *daemon) describeSupervision(status *api.Status) {
	status.Program, status.Restarts = d.link.Program, d.link.Restarts
	until := d.replaceableUntil.Load()
	status.Replaceable = until != nil && time.Now().Before(*until)
	// Linux gives the daemon another parent a moment before the link ends.
	if os.Getppid() == d.link.PID {
		status.SupervisorPID = d.link.PID
	} else if until == nil {
		status.Replaceable = true
	}
}

// rememberStatus saves the status for the commands that end during a hand-over.
func (d *daemon) rememberStatus() {
	status, _ := d.status() // After an error, only the sizes are missing.
	d.lastStatus.Store(&status)
}

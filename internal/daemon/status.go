package daemon

import (
	"os"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
)

// statusUser is the name under which status uses the volume.
const statusUser = "a request for the daemon's status"

// status describes the daemon to clients and to Prometheus. It never waits for the store, so its sizes are those of the
// last commit.
func (d *daemon) status() (api.Status, error) {
	options := &d.config.Options
	status := api.Status{
		PID: os.Getpid(), Mountpoint: api.Text(d.config.Mountpoint), Store: api.Text(d.config.Store),
		Log: api.Text(d.logSink.destination()), Options: api.Texts(d.config.OptionLists),
		ReadOnly: options.ReadOnly(), Codec: options.Setting.Codec.String(), Level: options.Setting.Level,
		SelfService: options.SelfService,
	}
	d.describeSupervision(&status)
	if d.metricsListener != nil {
		status.Metrics = "http://" + d.metricsListener.Addr().String() + "/metrics"
	}
	state := d.lifecycle.acquire(statusUser)
	if state == handingOver {
		return *d.lastStatus.Load(), nil
	}
	status.State = state.forClients()
	if state != serving {
		return status, nil
	}
	defer d.lifecycle.release(statusUser)

	// The activity comes first: if it shows no pending files, the sizes then include all that was done to them.
	status.Activity = toapi.Activity(d.volume.Activity())
	status.Health = toapi.Health(private.VolumeOf(d.volume).Health(), d.server.Requests(), d.store)
	usage, err := d.volume.Usage()
	status.MaxSize = d.maxSize()
	status.Device = d.mount.Device
	status.MountedReadOnly = d.isMountedReadOnly()
	status.Failure = toapi.ErrorText(d.volume.Failure())
	status.Schedule = toapi.Schedule(private.VolumeOf(d.volume).Schedule(), status.MountedReadOnly)
	status.Key = toapi.MasterKey(private.VolumeOf(d.volume).KeyStatus())
	status.Scrub = toapi.ScrubStatus(private.VolumeOf(d.volume).ScrubStatus())
	status.Loss = toapi.ErrorText(d.volume.Loss())
	status.Usage = toapi.Usage(usage)
	status.Engine = toapi.Engine(d.engine.Status())
	return status, err
}

package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/text/errorlines"
	"github.com/gpufs/gpufs/volume"
)

// registerCommands lists the handler of each command. A new command that uses the volume needs one line here.
func (d *daemon) registerCommands() {
	d.control.Describe = d.status
	d.control.OutsideOptions = d.config.publicOptions
	d.control.State = func() api.State { return d.lifecycle.current().forClients() }
	d.control.AllowOther, d.control.SelfService = d.config.Options.AllowOther, d.config.Options.SelfService
	d.control.OnHiddenError = func(caller control.Caller, err error) {
		d.log.Warn("a user's command failed", "uid", caller.UID, "error", err)
	}

	control.Handle(&d.control, api.Describe, d.describe)
	control.Handle(&d.control, api.Greet, d.describe)
	control.Handle(&d.control, api.AwaitExit, d.awaitExit)
	control.Handle(&d.control, api.RestoreSnapshot, d.requestRestore)
	control.Handle(&d.control, api.Restart, d.requestRestart)

	handleOnVolume(d, api.Measure, d.measure)
	handleOnVolume(d, api.Sync, d.sync)
	handleOnVolume(d, api.Check, d.check)
	handleOnVolume(d, api.Scrub, d.scrub)
	handleOnVolume(d, api.Hold, d.hold)
	handleOnVolume(d, api.RecordBackup, d.recordBackup)
	handleOnVolume(d, api.Compact, d.compact)
	handleOnVolume(d, api.RotateKey, d.rotateKey)
	handleOnVolume(d, api.Dedup, d.dedup)
	handleOnVolume(d, api.Recompress, d.recompress)
	handleOnVolume(d, api.Delta, d.delta)
	handleOnVolume(d, api.ListSnapshots, d.listSnapshots)
	handleOnVolume(d, api.DiffSnapshots, d.diffSnapshots)
	handleOnVolume(d, api.NameSnapshots, d.nameSnapshots)
	handleOnVolume(d, api.CreateSnapshot, d.createSnapshot)
	handleOnVolume(d, api.DeleteSnapshot, d.deleteSnapshot)
	handleOnVolume(d, api.DeleteSnapshots, d.deleteSnapshots)
	handleOnVolume(d, api.PruneSnapshots, d.pruneSnapshots)
	handleOnVolume(d, api.SetSchedule, d.setSchedule)
	handleOnVolume(d, api.MeasureHeld, d.measureHeld)
	handleOnVolume(d, api.SetMaxSize, d.setMaxSize)
	handleOnVolume(d, api.SetQuota, d.setQuota)
	handleOnVolume(d, api.ListQuotas, d.listQuotas)
	handleOnVolume(d, api.ListKeys, d.listKeys)
	handleOnVolume(d, api.AddKey, d.addKey)
	handleOnVolume(d, api.RemoveKey, d.removeKey)
	handleOnVolume(d, api.ListFeatures, d.listFeatures)
	handleOnVolume(d, api.EnableFeatures, d.enableFeatures)
}

// volumeCall is what a handler that uses the volume gets.
type volumeCall struct {
	*control.Call
	// daemonCtx ends when the daemon begins to finish or to hand over, and ctx also when the client disconnects.
	daemonCtx, ctx context.Context
	// volume stops waiting when ctx ends. It stays open until the handler returns.
	volume *volume.Volume
}

// handleOnVolume registers a handler that uses the volume. It refuses the command unless the daemon is serving, and refuses
// a command that changes the volume if the mount is read-only.
func handleOnVolume[Args, Result any](d *daemon, command api.Command[Args, Result], run func(volumeCall, Args) (Result, error)) {
	control.Handle(&d.control, command, func(clientCtx context.Context, call *control.Call, args Args) (result Result, err error) {
		user := describeClient(command.Name, call.ClientPID)
		if state := d.lifecycle.acquire(user); state != serving {
			return result, d.notServing(state)
		}
		defer d.lifecycle.release(user)
		if command.ChangesVolume {
			if err := d.checkWritable(); err != nil {
				return result, err
			}
		}
		daemonCtx := d.lifecycle.commandsContext()
		ctx, cancel := context.WithCancel(daemonCtx)
		defer cancel()
		defer context.AfterFunc(clientCtx, cancel)()

		result, err = run(volumeCall{call, daemonCtx, ctx, d.volume.WithContext(ctx)}, args)
		switch {
		case errors.Is(err, context.Canceled) && d.ctx.Err() != nil:
			err = api.Errorf(api.CodeNotServing, "the command was cut short, because %s was unmounted; mount it, and try again", d.config.Mountpoint)
		case errors.Is(err, context.Canceled) && daemonCtx.Err() != nil && command.Repeatable:
			err = d.notServing(handingOver)
		case errors.Is(err, context.Canceled) && daemonCtx.Err() != nil:
			err = api.Errorf(api.CodeNotServing, "the command was cut short by a restart of %s; run it again", d.config.Mountpoint)
		case errors.Is(err, volume.Errno(syscall.ENOSPC)) && !call.Caller.Admin:
			err = api.Errorf(api.CodeNoSpace, "%s is full; delete files, or ask the administrator for room", d.config.Mountpoint)
		case errors.Is(err, volume.Errno(syscall.ENOSPC)):
			err = withCode(api.CodeNoSpace, err)
		}
		return result, err
	})
}

// typedNames has the gpufs command that sends a command of the protocol, where the two names differ.
var typedNames = map[string]string{
	api.Measure.Name: "stats", api.MeasureHeld.Name: "du", api.Check.Name: "fsck", api.Hold.Name: "copy", api.DiffSnapshots.Name: "snapshot diff",
	api.ListSnapshots.Name: "snapshot list", api.CreateSnapshot.Name: "snapshot create", api.DeleteSnapshot.Name: "snapshot delete",
	api.DeleteSnapshots.Name: "snapshot delete", api.PruneSnapshots.Name: "snapshot prune", api.SetSchedule.Name: "snapshot schedule",
	api.ListFeatures.Name: "features", api.EnableFeatures.Name: "features", api.SetMaxSize.Name: "set",
	api.ListKeys.Name: "key list", api.AddKey.Name: "key add", api.RemoveKey.Name: "key remove", api.RotateKey.Name: "key rotate",
	api.SetQuota.Name: "quota set", api.ListQuotas.Name: "quota list",
}

// describeClient names a running command for a user, as in "copy (pid 412)".
func describeClient(command string, pid int) string {
	name := cmp.Or(typedNames[command], command)
	if pid == 0 {
		return name
	}
	return fmt.Sprintf("%s (pid %d)", name, pid)
}

func (d *daemon) notServing(s state) error {
	if s == handingOver {
		return api.Errorf(api.CodeRestarting, "the daemon of %s is restarting; try again", d.config.Mountpoint)
	}
	if s == restoring {
		return api.Errorf(api.CodeNotServing, "a snapshot is being restored in %s; try again afterwards", d.config.Mountpoint)
	}
	return api.Errorf(api.CodeNotServing, "%s has been unmounted; mount it, and try again", d.config.Mountpoint)
}

// withCode gives an error a code for the client, and keeps its messages.
func withCode(code api.Code, err error) error {
	return &api.Error{Code: code, Messages: api.Texts(errorlines.Split(err))}
}

// describe has nothing to do, because the last reply of every command has the status.
func (d *daemon) describe(context.Context, *control.Call, api.None) (api.None, error) {
	return api.None{}, nil
}

func (d *daemon) awaitExit(ctx context.Context, _ *control.Call, _ api.None) (api.None, error) {
	select {
	case <-ctx.Done():
		return api.None{}, ctx.Err()
	case <-d.handedOver:
		return api.None{}, d.notServing(handingOver)
	case <-d.closed:
	}
	if d.closeErr != nil && d.hasLoss {
		return api.None{}, withCode(api.CodeDataLost, d.closeErr)
	}
	return api.None{}, d.closeErr
}

// measure lets a scan that has begun outlive its client, so that the next client finds the result in the cache.
func (d *daemon) measure(c volumeCall, _ api.None) (api.Contents, error) {
	contents, err := d.contents.get(c.ctx, d.volume.WithContext(c.daemonCtx))
	return toapi.Contents(contents), err
}

func (d *daemon) sync(c volumeCall, args api.SyncArgs) (api.None, error) {
	d.applyRemountFlags()
	if args.WithMappings {
		d.server.WriteDirtyPages()
	}
	return api.None{}, c.volume.Settle()
}

func (d *daemon) check(c volumeCall, _ api.None) (api.CheckReport, error) {
	d.server.WriteDirtyPages()
	report, err := storeopen.Check(d.store, func() (volume.Report, error) { return c.volume.Check(c.Progress) })
	return toapi.CheckReport(report), err
}

// hold runs until its context ends.
func (d *daemon) hold(c volumeCall, _ api.None) (api.None, error) {
	d.server.WriteDirtyPages()
	hold, err := private.VolumeOf(c.volume).HoldSegments()
	if err != nil {
		return api.None{}, err
	}
	defer hold.Release()
	if err := c.Holding(); err != nil {
		return api.None{}, err
	}
	for {
		select {
		case update := <-c.Updates():
			hold.KeepOnly(update.KeepSegments)
		case <-c.ctx.Done():
			return api.None{}, c.ctx.Err()
		}
	}
}

func (d *daemon) recordBackup(c volumeCall, args api.BackupArgs) (api.None, error) {
	if args.Began.Unix() <= 0 {
		return api.None{}, api.Errorf(api.CodeBadRequest, `the arguments must have "began", which is a time after 1970`)
	}
	return api.None{}, private.VolumeOf(c.volume).RecordBackup(args.Began)
}

func (d *daemon) compact(c volumeCall, _ api.None) (api.None, error) {
	d.server.WriteDirtyPages()
	return api.None{}, c.volume.Compact()
}

func (d *daemon) dedup(c volumeCall, args api.TreeArgs) (api.Outcome, error) {
	if !c.Caller.Admin {
		return d.runForUser(c, args, private.VolumeOf(c.volume).DedupFor)
	}
	inodes, err := inodesOf(c.volume, args)
	if err != nil {
		return api.Outcome{}, err
	}
	d.server.WriteDirtyPages()
	outcome, err := c.volume.Dedup(inodes, c.Progress)
	return toapi.Outcome(outcome), err
}

func (d *daemon) recompress(c volumeCall, args api.TreeArgs) (api.Outcome, error) {
	if !c.Caller.Admin {
		return d.runForUser(c, args, private.VolumeOf(c.volume).RecompressFor)
	}
	inodes, err := inodesOf(c.volume, args)
	if err != nil {
		return api.Outcome{}, err
	}
	d.server.WriteDirtyPages()
	outcome, err := c.volume.Recompress(inodes, c.Progress)
	return toapi.Outcome(outcome), err
}

func (d *daemon) delta(c volumeCall, args api.DeltaArgs) (api.Outcome, error) {
	if !c.Caller.Admin {
		return d.deltaForUser(c, args)
	}
	inodes, err := inodesOf(c.volume, api.TreeArgs{Inodes: args.Inodes})
	if err != nil {
		return api.Outcome{}, err
	}
	d.server.WriteDirtyPages()
	outcome, err := c.volume.Delta(inodes, volume.Ino(args.Base), c.Progress)
	return toapi.Outcome(outcome), err
}

// inodesOf checks that the inodes exist. The jobs skip one that does not, since they take it for a file that was just deleted.
func inodesOf(v *volume.Volume, args api.TreeArgs) ([]volume.Ino, error) {
	if len(args.Inodes) == 0 {
		return nil, api.Errorf(api.CodeBadRequest, `the arguments must list at least one inode number in "inodes"`)
	}
	inodes := make([]volume.Ino, len(args.Inodes))
	for i, number := range args.Inodes {
		inodes[i] = volume.Ino(number)
		_, err := v.Attr(inodes[i])
		if errors.Is(err, volume.Errno(syscall.ESTALE)) {
			return nil, fmt.Errorf("no file or directory has the inode number %d; it may have been deleted", number)
		}
		if err != nil {
			return nil, fmt.Errorf("cannot read inode %d: %w", number, err)
		}
	}
	return inodes, nil
}

func (d *daemon) listSnapshots(c volumeCall, _ api.None) (api.SnapshotList, error) {
	snapshots, err := c.volume.Snapshots()
	return toapi.SnapshotList(snapshots), err
}

func (d *daemon) createSnapshot(c volumeCall, args api.SnapshotArgs) (api.Snapshot, error) {
	d.server.WriteDirtyPages()
	name := string(args.Name)
	snapshot, err := c.volume.CreateSnapshot(name)
	d.announceSnapshot(c, cmp.Or(snapshot.Name, name))
	return toapi.Snapshot(snapshot), err
}

func (d *daemon) deleteSnapshot(c volumeCall, args api.SnapshotArgs) (api.Outcome, error) {
	outcome, err := c.volume.DeleteSnapshot(string(args.Name), c.Progress)
	d.announceSnapshot(c, string(args.Name))
	return toapi.Outcome(outcome), err
}

// announceSnapshot makes the kernel forget what it has cached about a snapshot's name. Handlers call it even after an error,
// because a command can be cancelled while the commit that creates or deletes the snapshot goes on.
func (d *daemon) announceSnapshot(c volumeCall, name string) {
	if c.ctx.Err() != nil {
		// This waits for that commit. If it fails, the volume reports that by itself.
		_ = d.volume.WithContext(d.ctx).Sync()
	}
	d.server.SnapshotChanged(name)
}

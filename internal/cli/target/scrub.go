package target

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/storeopen"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/store"
	"github.com/gpufs/gpufs/internal/text/usage"
	"github.com/gpufs/gpufs/volume"
)

// Scrub reads every stored block. It changes nothing in a store that is not mounted.
func (t Target) Scrub(ctx context.Context, progress func(done, total int64) error) (report api.ScrubReport, err error) {
	if t.Daemon != nil {
		report, _, err = Do(ctx, t.Daemon, api.Scrub, api.ScrubArgs{}, progress)
		return report, err
	}
	return t.scrubOffline(ctx, nil, progress)
}

// ScrubFrom is like Scrub, and heals from a backup. If that is encrypted and its key is not named, the target's key is tried.
func (t Target) ScrubFrom(ctx context.Context, from string, key keysource.Source, progress func(done, total int64) error) (api.ScrubReport, error) {
	location, err := store.Resolve(from)
	if err != nil {
		return api.ScrubReport{}, err
	}
	if location == t.Store {
		return api.ScrubReport{}, usage.Errorf("--from names the store itself; name a backup that gpufs copy has made")
	}
	t.Key, key = t.Key.Remembering(), key.Remembering()
	backup := storeopen.BackupConfig{Name: string(location), Key: key, Fallback: key}
	if t.Key.IsNamed() {
		backup.Fallback = t.Key
	}
	secret, err := backup.Secret()
	// A daemon can still try the key of its own options.
	if err != nil && (t.Daemon == nil || !errors.Is(err, keysource.ErrNoKey)) {
		return api.ScrubReport{}, fmt.Errorf("cannot heal from the backup: %w", err)
	}
	if t.Daemon == nil {
		return t.scrubOffline(ctx, backup.Backup(), progress)
	}
	report, _, err := Do(ctx, t.Daemon, api.Scrub, api.ScrubArgs{From: api.Text(location), FromKey: secret}, progress)
	return report, err
}

// scrubOffline opens the store for writing only if there is a backup.
func (t Target) scrubOffline(ctx context.Context, from *private.Backup, progress func(done, total int64) error) (report api.ScrubReport, err error) {
	err = t.WithStore(from != nil, func(o Offline) error {
		o.backup = from
		return o.WithVolume(func(v *volume.Volume) error {
			found, err := private.VolumeOf(v.WithContext(ctx)).Scrub(progress)
			report = toapi.ScrubReport(found)
			return err
		})
	})
	return report, err
}

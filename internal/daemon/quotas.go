package daemon

import (
	"errors"
	"math"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/metrics"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/volume"
)

func (d *daemon) requireQuotas(v private.Volume) error {
	if !v.Features().Has(features.Quotas) {
		return withCode(api.CodeFailed, features.Missing(features.Quotas, d.config.Mountpoint))
	}
	return nil
}

func (d *daemon) setQuota(c volumeCall, args api.QuotaArgs) (result api.QuotaChanged, err error) {
	v := private.VolumeOf(c.volume)
	key, change, err := parseQuotaArgs(args)
	if err != nil {
		return result, err
	}
	if err := d.requireQuotas(v); err != nil {
		return result, err
	}
	if key.Kind == quota.Directory {
		if err := checkQuotaDirectory(c.volume, key.ID); err != nil {
			return result, err
		}
	}
	before, err := v.Quota(key)
	if err != nil {
		return result, err
	}
	// Pages that programs have already written would be lost if they came after the new limit.
	d.server.WriteDirtyPages()
	if err := v.SetQuota(key, change); err != nil {
		return result, err
	}
	after, err := v.Quota(key)
	return api.QuotaChanged{Before: toapi.Quota(before), After: toapi.Quota(after)}, err
}

func parseQuotaArgs(args api.QuotaArgs) (key quota.Key, change quota.Change, err error) {
	kind := slices.Index(toapi.QuotaKinds[:], args.Kind)
	switch {
	case kind < 0:
		return key, change, api.Errorf(api.CodeBadRequest, `"kind" must be "user", "group" or "directory", and is %q`, args.Kind)
	case args.ID == nil:
		return key, change, api.Errorf(api.CodeBadRequest, `the arguments must have an "id"`)
	case args.Kind != api.DirectoryQuota && *args.ID >= math.MaxUint32:
		return key, change, api.Errorf(api.CodeBadRequest, "%d is too large for the id of a %s", *args.ID, args.Kind)
	case args.Bytes == nil && args.Files == nil:
		return key, change, api.Errorf(api.CodeBadRequest, `the arguments must have "limit_bytes", "limit_files" or both`)
	}
	for _, limit := range []*int64{args.Bytes, args.Files} {
		switch {
		case limit == nil:
		case *limit == api.RemoveLimit:
			*limit = quota.NoLimit
		case *limit < 0:
			return key, change, api.Errorf(api.CodeBadRequest, "%d is not a limit; use 0 or more, or %d to remove it", *limit, api.RemoveLimit)
		}
	}
	return quota.Key{Kind: quota.Kind(kind), ID: *args.ID}, quota.Change{Bytes: args.Bytes, Files: args.Files}, nil
}

func checkQuotaDirectory(v *volume.Volume, number uint64) error {
	a, err := v.Attr(volume.Ino(number))
	switch {
	case errors.Is(err, volume.Errno(syscall.ESTALE)), err == nil && a.Mode&syscall.S_IFMT != syscall.S_IFDIR:
		return api.Errorf(api.CodeFailed, "no directory has the inode number %d; it may have been deleted", number)
	case err == nil && a.Ino.InSnapshot():
		return api.Errorf(api.CodeFailed, "the directory with the inode number %d is in a snapshot, which cannot have a quota", number)
	}
	return err
}

func (d *daemon) listQuotas(c volumeCall, _ api.None) (api.QuotaList, error) {
	v := private.VolumeOf(c.volume)
	if err := d.requireQuotas(v); err != nil {
		return api.QuotaList{}, err
	}
	if name := d.config.Options.Snapshot; name != "" {
		return api.QuotaList{}, api.Errorf(api.CodeFailed, "this mount shows the snapshot %s, and quotas count only the live files; "+
			"use gpufs du here, or list the quotas on a mount without snapshot=", name)
	}
	quotas, err := v.ListQuotas()
	if err != nil {
		return api.QuotaList{}, err
	}
	if !c.Caller.Admin {
		quotas = slices.DeleteFunc(quotas, func(s quota.Status) bool { return !c.isCallers(s.Key) })
	}
	return toapi.QuotaList(v, quotas)
}

// isCallers reports whether a quota is that of the caller, of one of their groups, or of a directory that either owns.
func (c volumeCall) isCallers(key quota.Key) bool {
	switch key.Kind {
	case quota.User:
		return key.ID == uint64(c.Caller.UID)
	case quota.Group:
		return c.Caller.InGroup(uint32(key.ID))
	}
	a, err := c.volume.Attr(volume.Ino(key.ID))
	// A directory's row has its path and its size, and many private homes can have the same group.
	return err == nil && (a.UID == c.Caller.UID || c.Caller.InGroup(a.GID)) &&
		private.VolumeOf(c.volume).MayList(private.User{UID: c.Caller.UID, Groups: c.Caller.Groups}, private.Ino(key.ID))
}

// quotasForMetrics returns nothing if the daemon is not serving, if its store has no quotas, or if it shows a snapshot.
func (d *daemon) quotasForMetrics() (found metrics.Quotas, err error) {
	if d.lifecycle.acquire(statusUser) != serving {
		return found, nil
	}
	defer d.lifecycle.release(statusUser)
	v := private.VolumeOf(d.volume)
	if !v.Features().Has(features.Quotas) || d.config.Options.Snapshot != "" {
		return found, nil
	}
	all, err := v.ListQuotas()
	if err != nil {
		return found, err
	}
	shown := metrics.ChooseQuotas(all)
	found.QuotaList, err = toapi.QuotaList(v, shown)
	found.Omitted = len(all) - len(shown)
	return found, err
}

package target

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/control"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/volume"
)

// Features lists the format features, and says which of them the store has.
func (t Target) Features(ctx context.Context) (list api.FeatureList, err error) {
	if t.Daemon != nil {
		list, _, err = control.Do(ctx, t.Daemon, api.ListFeatures, api.None{}, nil)
		return list, err
	}
	err = t.WithVolume(false, func(v *volume.Volume) error {
		list = toapi.FeatureList(private.VolumeOf(v).Features())
		return nil
	})
	return list, err
}

// RequireFeature returns an error if the daemon says that the store lacks a feature. It leaves any other failure for the
// command itself to report.
func (t *Trees) RequireFeature(ctx context.Context, f features.Feature) error {
	list, _, err := control.Do(ctx, t.Daemon, api.ListFeatures, api.None{}, nil)
	lacking := func(listed api.Feature) bool { return listed.Name == f.Name && !listed.Enabled }
	if err == nil && slices.ContainsFunc(list.Features, lacking) {
		return features.Missing(f, t.first.Mount.Point)
	}
	return nil
}

// EnableFeatures adds format features to the store, and returns the new list.
func (t Target) EnableFeatures(ctx context.Context, wanted features.Set) (list api.FeatureList, err error) {
	if t.Daemon != nil {
		if err := t.CheckWritable(); err != nil {
			return list, err
		}
		// The daemon may be of another release, so it gets the names, and never the word "all".
		list, _, err = Do(ctx, t.Daemon, api.EnableFeatures, api.FeatureArgs{Names: wanted.Names()}, nil)
		if api.CodeOf(err) == api.CodeBadRequest {
			// This gpufs knows all the names, so the daemon is an older one.
			err = fmt.Errorf("the daemon is older than this gpufs, and says: %w; unmount and mount again", err)
		}
		return list, err
	}
	err = t.WithVolume(true, func(v *volume.Volume) error {
		err := private.VolumeOf(v).EnableFeatures(wanted)
		list = toapi.FeatureList(private.VolumeOf(v).Features())
		return err
	})
	return list, err
}

package daemon

import (
	"strings"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/private"
)

func (d *daemon) listFeatures(c volumeCall, _ api.None) (api.FeatureList, error) {
	return toapi.FeatureList(private.VolumeOf(c.volume).Features()), nil
}

func (d *daemon) enableFeatures(c volumeCall, args api.FeatureArgs) (api.FeatureList, error) {
	if len(args.Names) == 0 {
		return api.FeatureList{}, api.Errorf(api.CodeBadRequest, `the arguments must list at least one feature in "names"`)
	}
	wanted, err := features.Parse(strings.Join(args.Names, ","))
	if err != nil {
		return api.FeatureList{}, api.Errorf(api.CodeBadRequest, "%v", err)
	}
	if err := private.VolumeOf(c.volume).EnableFeatures(wanted); err != nil {
		return api.FeatureList{}, err
	}
	return toapi.FeatureList(private.VolumeOf(c.volume).Features()), nil
}

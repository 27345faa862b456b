package volume

import (
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/vfs"
)

func (v privateVolume) Kept() *kept.Memory { return v.kept }

func (v privateVolume) Mount() *vfs.Mount { return v.files.Mount() }

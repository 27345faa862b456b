package volume

import "github.com/gpufs/gpufs/internal/vfs"

// Mount returns what lets a mount outlive the process that serves it. It is for package fs.
func (v *Volume) Mount() *vfs.Mount { return v.files.Mount() }

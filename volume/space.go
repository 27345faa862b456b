package volume

import (
	"slices"

	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/quota"
)

func (v privateVolume) KeepRoomForRoot(keep bool) { v.txn.Claims.KeepRoomForRoot(keep) }

func (v privateVolume) SpaceAt(ino private.Ino) (private.Space, error) {
	// Inodes have no limit of their own. This is about what one takes in the log and the index.
	const bytesPerInode = 512
	disk, err := v.txn.Usage()
	freeInodes := disk.FreeBytes / bytesPerInode
	space := private.Space{
		Bytes:  private.Capacity{Used: disk.DiskBytes, Free: disk.FreeBytes, Available: disk.AvailableBytes},
		Inodes: private.Capacity{Used: v.txn.State().Inodes, Free: freeInodes, Available: freeInodes},
	}
	// df must also work for a directory that is deleted or damaged. It then shows the whole volume.
	quotas, _ := v.QuotasOver(ino)
	for _, q := range slices.Backward(quotas) {
		space.Bytes = withinQuota(space.Bytes, q.Used.Bytes, q.Limit.Bytes)
		space.Inodes = withinQuota(space.Inodes, q.Used.Files, q.Limit.Files)
	}
	return space, err
}

// withinQuota returns the capacity of a quota. No more is available in it than around it.
func withinQuota(outer private.Capacity, used, limit int64) private.Capacity {
	if limit == quota.NoLimit {
		return outer
	}
	used = min(used, limit)
	return private.Capacity{Used: used, Free: limit - used, Available: min(limit-used, outer.Available)}
}

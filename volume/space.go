package volume

import "github.com/gpufs/gpufs/internal/private"

func (v privateVolume) KeepRoomForRoot(keep bool) { v.txn.Claims.KeepRoomForRoot(keep) }

func (v privateVolume) SpaceAt(private.Ino) (private.Space, error) {
	// Inodes have no limit of their own. This is about what one takes in the log and the index.
	const bytesPerInode = 512
	disk, err := v.txn.Usage()
	return private.Space{
		Bytes:  private.Capacity{Used: disk.DiskBytes, Free: disk.FreeBytes, Available: disk.AvailableBytes},
		Inodes: private.Capacity{Used: v.txn.State().Inodes, Free: disk.FreeBytes / bytesPerInode},
	}, err
}

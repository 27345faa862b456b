package volume

import (
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/vfs"
)

// Ino numbers an inode. A file in a snapshot has the number that it had in the live tree, with the snapshot's number in
// the bits above.
type Ino uint64

const (
	// Root is the top directory.
	Root = Ino(vfs.Root)
	// SnapshotsDirectory is the directory in Root that has an entry for each snapshot. Listings of Root leave it out.
	SnapshotsDirectory = Ino(vfs.SnapshotsDirectory)
	// SnapshotsName is its name.
	SnapshotsName = vfs.SnapshotsName
)

// Limits. All but MaxLinks are those of Linux itself.
const (
	MaxNameLength = vfs.MaxNameLength
	MaxFileSize   = vfs.MaxFileSize
	MaxLinks      = vfs.MaxLinks
)

// InSnapshot reports whether the inode is SnapshotsDirectory or lies under it, and so can never be changed.
func (ino Ino) InSnapshot() bool { return vfs.Ino(ino).InSnapshot() }

// Attr is an inode's attributes.
type Attr struct {
	Ino Ino
	// Parent is the directory in which the inode last got a name.
	Parent                        Ino
	Mode, Links, UID, GID, Device uint32
	// Size is a directory's number of entries, and any other file's length.
	Size                       int64
	Atime, Mtime, Ctime, Birth time.Time
	Target                     string // of a symbolic link
	// LastOffset is the highest offset that a directory has given an entry.
	LastOffset uint64
	// DataBytes is the size without holes, as of the last commit. StoredBytes is the size after compression, with an
	// estimate for uncommitted changes.
	DataBytes, StoredBytes int64
	// Settled means that no change to the data is waiting for its commit, so those two sizes are final.
	Settled bool
	Flags   Flags
}

func publicAttr(a vfs.Attr, err error) (Attr, error) {
	return Attr{
		Ino: Ino(a.Ino), Parent: Ino(a.Parent), Mode: a.Mode, Links: a.Links, UID: a.UID, GID: a.GID, Device: a.Device, Size: a.Size,
		Atime: a.Atime, Mtime: a.Mtime, Ctime: a.Ctime, Birth: a.Birth, Target: a.Target, LastOffset: a.LastOffset,
		DataBytes: a.DataBytes, StoredBytes: a.StoredBytes, Settled: a.Committed, Flags: a.Flags,
	}, publicError(err)
}

// Attr returns an inode's attributes.
func (v *Volume) Attr(ino Ino) (Attr, error) { return publicAttr(v.files.Attr(vfs.Ino(ino))) }

// AttrChange has the attributes to set; the others are nil.
type AttrChange struct {
	Mode, UID, GID *uint32
	Size           *int64
	Atime, Mtime   *time.Time
	// DropSetID clears the set-user-id bit, and the set-group-id bit of a file that its group may execute.
	DropSetID bool
	// DropSetGID clears the set-group-id bit of any file. DropCapabilities removes the file's capabilities.
	DropSetGID, DropCapabilities bool
	// Touch means that Atime and Mtime are both the current time, which an append-only inode allows.
	Touch bool
}

// SetAttr changes all of the given attributes or none. Shrinking a file works on a full disk. A file that loses very many
// blocks shrinks in steps, so an error or a crash can leave it between the two sizes.
func (v *Volume) SetAttr(ino Ino, c AttrChange) (Attr, error) {
	return publicAttr(v.files.SetAttr(v.ctx, vfs.Ino(ino), vfs.AttrChange(c)))
}

// DropPrivileges removes what a file loses when it is changed: its capabilities, and with setID also its set-id bits. It
// reports whether the file had any.
func (v *Volume) DropPrivileges(ino Ino, setID bool) (dropped bool, err error) {
	dropped, err = v.files.DropPrivileges(v.ctx, vfs.Ino(ino), setID)
	return dropped, publicError(err)
}

// AccessTimeIsDue reports whether a read of an inode should be recorded, by the rule of Linux's relatime. It never should
// in a snapshot, or in a backup that has no changes of its own.
func (v *Volume) AccessTimeIsDue(ino Ino) bool { return v.files.AccessTimeIsDue(vfs.Ino(ino)) }

// RecordAccess sets an inode's access time to now, and leaves its change time alone. On a nearly full disk it fails at once.
func (v *Volume) RecordAccess(ino Ino) error {
	return publicError(v.files.RecordAccess(v.ctx, vfs.Ino(ino)))
}

// Xattr returns an extended attribute.
func (v *Volume) Xattr(ino Ino, name string) ([]byte, error) {
	value, err := v.files.Xattr(vfs.Ino(ino), name)
	return value, publicError(err)
}

// XattrNames lists an inode's extended attributes.
func (v *Volume) XattrNames(ino Ino) ([]string, error) {
	names, err := v.files.XattrNames(vfs.Ino(ino))
	return names, publicError(err)
}

// XattrOptions are the conditions of SetXattr.
type XattrOptions struct {
	MustBeNew, MustExist bool
	// DropSetGID clears the set-group-id bit when an access ACL is set. It is for a caller outside the file's group.
	DropSetGID bool
}

// SetXattr sets an extended attribute. An access ACL also sets the permission bits.
func (v *Volume) SetXattr(ino Ino, name string, value []byte, options XattrOptions) error {
	return publicError(v.files.SetXattr(v.ctx, vfs.Ino(ino), name, value, vfs.XattrOptions(options)))
}

// RemoveXattr removes an extended attribute.
func (v *Volume) RemoveXattr(ino Ino, name string) error {
	return publicError(v.files.RemoveXattr(v.ctx, vfs.Ino(ino), name))
}

// Policy says how a file's new blocks are compressed. The codec, the level and the filter each come from the nearest
// extended attribute on the way from the file up to the root, or else from the volume's options.
type Policy struct {
	Setting codec.Setting
	// ChosenBy has the inode that chose the codec, the level and the filter, or zero.
	ChosenBy [len(policy.Keys)]Ino
	// Delta and Dedup say whether background jobs store the file as a delta, and share its equal blocks. They are inherited
	// in the same way, and are off by default.
	Delta, Dedup Switch
}

// Switch says whether a background job works on a file.
type Switch struct {
	Auto bool
	// ChosenBy is the inode that set the switch, or zero.
	ChosenBy Ino
}

// Policy returns the policy of a file or directory.
func (v *Volume) Policy(ino Ino) (Policy, error) {
	found, err := v.files.Policy(vfs.Ino(ino))
	p := Policy{
		Setting: found.Setting,
		Delta:   Switch{found.Delta.Auto, Ino(found.Delta.ChosenBy)}, Dedup: Switch{found.Dedup.Auto, Ino(found.Dedup.ChosenBy)},
	}
	for i, by := range found.ChosenBy {
		p.ChosenBy[i] = Ino(by)
	}
	return p, publicError(err)
}

// BlockInfo describes one of a file's stored blocks.
type BlockInfo struct {
	ID                    uint64
	PlainSize, StoredSize uint32
	Codec                 uint8
	// Shared means that a snapshot, another file or another position in this file has the block too, or that it is the
	// base of a delta.
	Shared bool
}

// Blocks describes a file's committed blocks from a block number on, but no more than limit of them. It returns the number
// from which to continue, or zero at the end.
func (v *Volume) Blocks(ino Ino, from int64, limit int) (blocks []BlockInfo, next int64, err error) {
	found, next, err := v.files.Blocks(vfs.Ino(ino), from, limit)
	return convertAll(found, func(b vfs.BlockDetail) BlockInfo {
		return BlockInfo{b.ID, b.PlainSize, b.StoredSize, uint8(b.Codec), b.Shared}
	}), next, publicError(err)
}

func (v privateVolume) BlockDetails(ino vfs.Ino, from int64, limit int) (blocks []private.BlockDetail, next int64, err error) {
	blocks, next, err = v.files.Blocks(ino, from, limit)
	return blocks, next, publicError(err)
}

func (v privateVolume) Bases(ino vfs.Ino, from int64, limit int) (bases []private.BaseInfo, next int64, err error) {
	found, next, err := v.files.Bases(ino, from, limit)
	return convertAll(found, func(b vfs.BaseInfo) private.BaseInfo { return private.BaseInfo(b) }), next, publicError(err)
}

// convertAll converts each element of a slice. An empty slice gives nil.
func convertAll[From, To any](all []From, convert func(From) To) (converted []To) {
	for _, element := range all {
		converted = append(converted, convert(element))
	}
	return converted
}

package treecopy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/fileflags"
	"github.com/gpufs/gpufs/internal/control/inquiry"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/volume"
)

// restorePlan has the differences between a snapshot's tree and the live one. Of the unchanged files it has only the directories.
type restorePlan struct {
	// newDirectories maps each directory that must be created to the name under which it is built.
	newDirectories map[string]string
	files          []stagedFile
	swaps          []swap
	// extras are the live files and trees that the snapshot lacks.
	extras []string
	// directories are those that both trees have, parents first. touched has the ones whose entries change.
	directories []keptDirectory
	touched     map[string]bool
	// losesState says that the restore replaces or removes something, and does not only add.
	losesState bool
	// losesDirectory says that a directory is among those.
	losesDirectory bool

	links *linkGroups[struct{}]
	// intact has the live inodes with several names that have been found to equal a file of the snapshot.
	intact map[uint64]bool
	// mounts has the absolute paths within the restored path on which something is mounted.
	mounts  []string
	failure error // of planFile, which links calls
}

// stagedFile is a file, other than a directory, that needs new names.
type stagedFile struct {
	original string
	names    []string
	// If intact is not zero, the live file at original has that inode number and is unchanged. The names become links to it.
	intact uint64
}

// swap moves a clone into place.
type swap struct{ temporary, name string }

type keptDirectory struct {
	name string
	live unix.Stat_t
	want attributes
	// liveACL is nil if the live directory has no access ACL.
	liveACL []byte
	// differs says that some attribute other than the times has changed, and is to be restored.
	differs bool
}

// makePlan changes nothing. It refuses a restore that permissions, flags or mounts would stop halfway.
func (r *Restore) makePlan(ctx context.Context) error {
	p := &r.plan
	*p = restorePlan{newDirectories: map[string]string{}, touched: map[string]bool{}, intact: map[uint64]bool{}}
	p.links = newLinkGroups(func(_ struct{}, names []string) {
		if p.failure == nil {
			p.failure = r.planFile(names)
		}
	})
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	for _, m := range mounts {
		if m.Mountpoint != r.Mountpoint && mounttable.Within(m.Mountpoint, r.Path) {
			p.mounts = append(p.mounts, m.Mountpoint)
		}
	}
	if err := r.planParents(path.Dir(r.top)); err != nil {
		return err
	}
	if err := r.planEntry(ctx, r.top); err != nil {
		return err
	}
	p.links.flush()
	if p.failure != nil {
		return p.failure
	}
	for _, name := range slices.Sorted(maps.Keys(p.touched)) {
		if err := r.checkDirectory(name); err != nil {
			return err
		}
	}
	return nil
}

// planParents brings back the directories above the path that have been deleted, without their other entries.
func (r *Restore) planParents(name string) error {
	if name == "." {
		return nil
	}
	if err := r.planParents(path.Dir(name)); err != nil {
		return err
	}
	live, err := r.liveStat(name)
	switch {
	case err != nil:
		return err
	case live == nil:
		if old, err := r.from.stat(name); err == nil && isOthers(&old) {
			return r.othersError(name)
		}
		r.planNewDirectory(name)
	case !isDirectory(live):
		return fmt.Errorf("%s is no longer a directory; move it away, or restore that path instead", r.to.path(name))
	case live.Dev != r.device():
		return fmt.Errorf("another filesystem is mounted on %s; unmount it first", r.to.path(name))
	case r.wouldExpose(name, live):
		return fmt.Errorf("%s was private, and another user's directory has taken its name; move that away, or restore that path instead",
			r.to.path(name))
	default:
		r.to.pinned[name] = live.Ino
	}
	return nil
}

// wouldExpose reports whether another user's directory has taken the name of a private one. If files were restored into it, that
// user could read those that only the old directory has kept private.
func (r *Restore) wouldExpose(name string, live *unix.Stat_t) bool {
	if live.Uid == 0 || int(live.Uid) == os.Geteuid() {
		return false
	}
	old, err := r.from.stat(name)
	return err == nil && old.Uid != live.Uid && old.Mode&unix.S_IXOTH == 0 && !isSameInode(&old, live)
}

// isSameInode takes a file in a snapshot, which has its old inode number with the snapshot's number in the bits above.
func isSameInode(old, live *unix.Stat_t) bool {
	return old.Ino&uint64(volume.SnapshotsDirectory) == live.Ino
}

func (r *Restore) device() uint64 {
	stat, _ := r.to.stat(".") // After an error, no device matches.
	return stat.Dev
}

func isDirectory(stat *unix.Stat_t) bool { return stat.Mode&unix.S_IFMT == unix.S_IFDIR }

// liveStat returns nil if the live tree has no such name.
func (r *Restore) liveStat(name string) (*unix.Stat_t, error) {
	if _, isNew := r.plan.newDirectories[path.Dir(name)]; isNew {
		return nil, nil //nolint:nilnil // A missing file is no error here.
	}
	stat, err := r.to.stat(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil //nolint:nilnil // As above.
	}
	return &stat, err
}

func (r *Restore) planNewDirectory(name string) {
	r.plan.newDirectories[name] = r.plan.stagedName(name)
	r.Restored++
}

// planEntry takes a name that the snapshot has.
func (r *Restore) planEntry(ctx context.Context, name string) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if slices.Contains(r.plan.mounts, r.to.path(name)) {
		return nil
	}
	r.Examined.Add(1)
	old, err := r.from.stat(name)
	if err != nil {
		return err
	}
	if !isDirectory(&old) {
		r.plan.links.add(fileID{old.Dev, old.Ino}, linksOf(&old), name, struct{}{})
		return r.plan.failure
	}
	live, err := r.liveStat(name)
	if err != nil {
		return err
	}
	stays := live != nil && isDirectory(live) && !r.wouldExpose(name, live)
	shared := isOthers(&old) || isOthers(live)
	if stays && shared && r.isClosed(name) || !stays && (shared || r.holdsOthers(name, live)) {
		return r.leave(name)
	}
	entries, err := r.from.list(name)
	if err != nil {
		return err
	}
	slices.Sort(entries)
	if stays {
		err = r.planKeptDirectory(name, live, entries, shared)
	} else {
		r.planNewDirectory(name)
		err = r.planDisplacing(name, live)
	}
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := r.planEntry(ctx, path.Join(name, entry)); err != nil {
			return err
		}
	}
	return nil
}

// planKeptDirectory takes the sorted entries that a directory has in the snapshot. A shared directory is or was another user's, and
// keeps its attributes.
func (r *Restore) planKeptDirectory(name string, live *unix.Stat_t, entries []string, shared bool) error {
	p := &r.plan
	r.to.pinned[name] = live.Ino
	d := keptDirectory{name: name, live: *live}
	err := r.withBoth(name, func(old, current *os.File) (err error) {
		d.want, _, err = readAttributes(old)
		if err != nil {
			return err
		}
		has, _, err := readAttributes(current)
		d.differs, d.liveACL = !has.equalsExceptTimes(d.want), has.xattrs[accessACL]
		return err
	})
	if err != nil {
		return err
	}
	if d.differs && shared {
		d.differs = false
		r.Left = append(r.Left, r.to.path(name))
	}
	if d.differs {
		r.Restored++
		p.losesState = true
		if err := r.to.checkFlags("change", name, name, fileflags.ForbidChanging); err != nil {
			return err
		}
	}
	p.directories = append(p.directories, d)
	return r.planExtras(name, entries)
}

func (r *Restore) planExtras(directory string, entries []string) error {
	p := &r.plan
	present, err := r.to.list(directory)
	if err != nil {
		return err
	}
	for _, entry := range present {
		name := path.Join(directory, entry)
		if _, wanted := slices.BinarySearch(entries, entry); wanted || slices.Contains(p.mounts, r.to.path(name)) {
			continue
		}
		live, err := r.liveStat(name)
		if err == nil && r.holdsOthers(name, live) {
			r.Left = append(r.Left, r.to.path(name))
			continue
		}
		if err == nil {
			err = r.planDisplacing(name, live)
		}
		if err != nil {
			return err
		}
		p.extras, p.touched[directory] = append(p.extras, name), true
		r.Removed++
	}
	return nil
}

// planFile takes all the names that a file of the snapshot has within the path. If one of them still leads to an equal
// file, that file stays, and the others become links to it.
func (r *Restore) planFile(names []string) error {
	file := stagedFile{original: names[0]}
	old, err := r.from.stat(names[0])
	if err != nil {
		return err
	}
	live := make([]*unix.Stat_t, len(names))
	for i, name := range names {
		live[i], err = r.liveStat(name)
		if err != nil {
			return err
		}
		// Two files of the snapshot that have since been linked together must part again.
		if file.intact == 0 && live[i] != nil && !r.plan.intact[live[i].Ino] && r.isUnchanged(name) {
			file.original, file.intact = name, live[i].Ino
			if live[i].Nlink > 1 {
				r.plan.intact[file.intact] = true
			}
		}
	}
	for i, name := range names {
		if live[i] != nil && live[i].Ino == file.intact {
			continue
		}
		if isOthers(&old) || r.holdsOthers(name, live[i]) {
			if err := r.leave(name); err != nil {
				return err
			}
			continue
		}
		if err := r.planDisplacing(name, live[i]); err != nil {
			return err
		}
		file.names = append(file.names, r.plan.stagedName(name))
		r.Restored++
	}
	if len(file.names) > 0 {
		r.plan.files = append(r.plan.files, file)
	}
	return nil
}

// planDisplacing checks that a live file can be moved away. It accepts nil for a name that is free.
func (r *Restore) planDisplacing(name string, live *unix.Stat_t) error {
	if live == nil {
		return nil
	}
	r.plan.losesState = true
	r.plan.losesDirectory = r.plan.losesDirectory || isDirectory(live)
	for _, point := range r.plan.mounts {
		if strings.HasPrefix(point, r.to.path(name)+"/") {
			return fmt.Errorf("%s would be taken away, and something is mounted on %s; unmount that first", r.to.path(name), point)
		}
	}
	return r.to.checkFlags("replace", name, name, fileflags.ForbidChanging)
}

// checkDirectory checks that the caller can change a directory's entries.
func (r *Restore) checkDirectory(name string) error {
	if err := r.to.checkFlags("change", name, name, fileflags.ForbidChanging); err != nil {
		return err
	}
	if stat, err := r.to.stat(name); err == nil && isOwnAndReadOnly(&stat) && mounttable.Within(r.to.path(name), r.Path) {
		return nil
	}
	return r.to.at("change", name, func(dir int, base string) error { return unix.Faccessat(dir, base, unix.W_OK, unix.AT_EACCESS) })
}

// withBoth calls use with handles of a name in the snapshot and in the live tree.
func (r *Restore) withBoth(name string, use func(old, current *os.File) error) error {
	return r.from.withHandle(name, func(old *os.File) error {
		return r.to.withHandle(name, func(current *os.File) error { return use(old, current) })
	})
}

// isUnchanged reports whether a live file is known to equal the snapshot's. It reads no data, but compares the lists of blocks.
func (r *Restore) isUnchanged(name string) (unchanged bool) {
	// A file that cannot be compared counts as changed. Copying it then meets the same error.
	_ = r.withBoth(name, func(old, current *os.File) error {
		var was, is unix.Stat_t
		if err := errors.Join(unix.Fstat(descriptor(old), &was), unix.Fstat(descriptor(current), &is)); err != nil {
			return err
		}
		untouched := isSameInode(&was, &is) && was.Ctim == is.Ctim
		if was.Size != is.Size || was.Mtim != is.Mtim || !untouched && !haveEqualAttributes(old, current) {
			return nil
		}
		if is.Mode&unix.S_IFMT != unix.S_IFREG || is.Size == 0 {
			unchanged = true
			return nil
		}
		// The times alone would miss a write through a mapping.
		oldBlocks, oldErr := r.from.hashOfBlocks(name)
		blocks, err := r.to.hashOfBlocks(name)
		err = errors.Join(oldErr, err)
		unchanged = err == nil && blocks == oldBlocks || untouched && errors.Is(err, fs.ErrPermission)
		return nil
	})
	return unchanged
}

func haveEqualAttributes(one, other *os.File) bool {
	a, _, errA := readAttributes(one)
	b, _, errB := readAttributes(other)
	return errA == nil && errB == nil && a.equalsExceptTimes(b)
}

func (a attributes) equalsExceptTimes(b attributes) bool {
	return a.mode == b.mode && a.uid == b.uid && a.gid == b.gid && a.device == b.device && a.target == b.target &&
		maps.EqualFunc(a.xattrs, b.xattrs, bytes.Equal)
}

var blockListSeed = maphash.MakeSeed()

// hashOfBlocks hashes the ids, offsets and lengths of a regular file's committed blocks.
func (t tree) hashOfBlocks(name string) (uint64, error) {
	var hash maphash.Hash
	hash.SetSeed(blockListSeed)
	err := t.at("read", name, func(dir int, base string) error {
		return inquiry.BlockDetails(procPathOf(dir)+"/"+base, func(b private.BlockDetail) {
			maphash.WriteComparable(&hash, [...]uint64{b.ID, uint64(b.Offset), uint64(b.PlainSize)})
		})
	})
	return hash.Sum64(), err
}

package treecopy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
)

// Import copies the contents of a directory into a directory of a mount.
//
// The import can be killed at any point, and so can the daemon. A copy gets its name only once it is complete, durable and
// verified. So a file with a name is never a torn copy, and is never removed again. An original is removed only after its
// copy's name is durable too. The next run therefore needs no record of the files: it compares those that it finds.
type Import struct {
	From, To string
	Move     bool
	DryRun   bool
	// Overwrite replaces a file in the destination that differs. Without it, such a file is a problem, and both are kept.
	Overwrite bool
	// Stores are folders that are left out wherever they occur in the source.
	Stores []string
	// Problem is called for each file that is not imported. Calls do not overlap.
	Problem func(error)
	// LeftOut is called for each directory that is skipped on purpose.
	LeftOut func(path, why string)

	Counts
	// Found counts the files that were in the destination already, and Removed counts the originals that were removed.
	Found, Removed atomic.Int64
	// Removable counts the originals that a move would remove. Only a dry run sets it.
	Removable atomic.Int64
	// Total is the length of all the files, and Done is the length of those that have been dealt with.
	Done, Total atomic.Int64

	from, to      tree // in a dry run, to is empty if the destination does not exist
	ctx           context.Context
	stop          context.CancelCauseFunc
	directories   []directory // parents first
	maxBatchBytes int64
	slowFlush     sync.Once

	mu            sync.Mutex      // guards the fields below, and is held during the calls of Problem
	kept          map[string]bool // the names that stay in the source
	postponed     []original      // the files for which there was no space
	noSpaceInARow int             // the number of those since the last file that was imported
}

// original is a file of the source that is not a directory, with all its names in the tree.
type original struct {
	names []string
	size  int64
}

// These are the reasons why a file is not imported.
var (
	errDiffers = errors.New("it differs from its original, and both are kept; delete one, or use --overwrite")
	errChanged = errors.New("it changed meanwhile, and is kept; stop what writes it, and run this again")
	errInUse   = errors.New("it is open for writing, and is kept; stop what writes it, and run this again")
	errPartial = errors.New("its copy cannot have its owner or all its attributes, so it is kept; run this as root, or delete it yourself")
	errNoRoom  = errors.New("there is no room for its copy beside it, so it is kept; free some space, and run this again")
	errMisread = errors.New("its copy reads back with other bytes, so it is kept; run gpufs fsck, and test the memory")
)

// Run returns an error only if it had to stop early.
func (m *Import) Run(ctx context.Context) (err error) {
	m.ctx, m.stop = context.WithCancelCause(ctx)
	defer m.stop(nil)
	m.kept = map[string]bool{}
	m.from, err = openTree(m.From)
	if err != nil {
		return err
	}
	defer closeQuietly(m.from.top)
	if err := m.openDestination(); err != nil {
		return err
	}
	defer closeQuietly(m.to.top)

	m.createDirectories()
	if m.Move && !m.DryRun && m.ctx.Err() == nil {
		if err := m.saveDirectoryTimes(); err != nil {
			return err
		}
	}
	fanOut(m.ctx, m.listFiles, func(files func(func(original) bool)) {
		b := m.newBatch(m.postpone)
		for file := range files {
			if m.isFull() {
				m.postpone(file, nil)
			} else {
				b.add(file)
			}
		}
		b.finish()
	})
	m.retryPostponed()
	if m.DryRun {
		m.predictDirectories()
	}
	if m.DryRun || m.ctx.Err() != nil {
		return context.Cause(m.ctx)
	}
	return m.finishDirectories()
}

// openDestination creates the destination if it is missing, and locks it. A dry run does neither.
func (m *Import) openDestination() (err error) {
	if !m.DryRun {
		if _, err := os.Stat(m.To); errors.Is(err, os.ErrNotExist) {
			if err := os.MkdirAll(m.To, 0o777); err != nil {
				return err
			}
		}
	}
	m.to, err = openTree(m.To)
	if m.DryRun && errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil || m.DryRun {
		return err
	}
	if err := m.prepareDestination(); err != nil {
		closeQuietly(m.to.top)
		return err
	}
	return nil
}

func (m *Import) prepareDestination() error {
	if unix.Flock(descriptor(m.to.top), unix.LOCK_EX|unix.LOCK_NB) != nil {
		return fmt.Errorf("another import into %s is running; wait for it to end", m.To)
	}
	var disk unix.Statfs_t
	if err := unix.Fstatfs(descriptor(m.to.top), &disk); err != nil {
		return err
	}
	// The originals of a batch free their space only when the batch is finished, so all batches must fit beside them.
	m.maxBatchBytes = min(int64(disk.Bavail)*disk.Bsize/4/workers, 256<<20)
	if err := m.copyTopAttributes(); err != nil {
		return err
	}
	// After this flush, the copies from an earlier run are verified against the store, and not against write buffers.
	return m.flush()
}

// flush makes all changes to the mount durable.
func (m *Import) flush() error {
	// The workers flush often and side by side, so only the first flush that is slow is reported.
	timer := time.AfterFunc(notice.Delay, func() { m.slowFlush.Do(func() { notice.Waiting(target.CommitOf(m.To)) }) })
	defer timer.Stop()
	return m.to.top.Sync()
}

// report passes an error to Problem, and marks the names as kept. If the files that follow would meet the same error, it stops the
// import instead.
func (m *Import) report(err error, names ...string) {
	if isAny(err, unix.ENOTCONN, unix.ECONNABORTED, unix.EROFS, unix.EDQUOT) || isAny(err, unix.ENOSPC) && !m.Move {
		m.stop(err)
	}
	if m.ctx.Err() != nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, name := range names {
		m.keep(name)
	}
	m.Problem(err)
}

// keep records that a name stays in the source, and so do the directories above it.
func (m *Import) keep(name string) {
	for ; !m.kept[name]; name = path.Dir(name) {
		m.kept[name] = true
	}
}

// listFiles sends a file with several names only once it has found them all, so that no name is removed before the others
// are copied.
func (m *Import) listFiles(send func(original)) {
	files := newLinkGroups(func(size int64, names []string) { send(original{names, size}) })
	defer files.flush()
	for _, dir := range m.directories {
		m.eachEntry(dir.name, func(name string, stat *unix.Stat_t) {
			if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
				files.add(fileID{stat.Dev, stat.Ino}, linksOf(stat), name, stat.Size)
			}
		}, m.report)
	}
}

// eachEntry lists a directory of the source in sorted order. It skips a name that has disappeared meanwhile.
func (m *Import) eachEntry(dir string, each func(name string, stat *unix.Stat_t), problem func(error, ...string)) {
	names, err := m.from.list(dir)
	if err != nil {
		problem(err, dir)
	}
	slices.Sort(names)
	reserved := m.timesFileName()
	for i := 0; i < len(names) && m.ctx.Err() == nil; i++ {
		name := path.Join(dir, names[i])
		switch stat, err := m.from.stat(name); {
		case errors.Is(err, os.ErrNotExist):
		case err != nil:
			problem(err, name)
		case strings.HasPrefix(name, reserved):
			problem(pathError("copy", m.from.path(name), errors.New("the import needs that name; rename it")), name)
		default:
			each(name, &stat)
		}
	}
}

// maxNoSpaceInARow is the number of files in a row that find no space, after which the store is taken to be full.
const maxNoSpaceInARow = 2 * workers

// postpone sets a file aside until the other originals have freed their space.
func (m *Import) postpone(file original, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.postponed = append(m.postponed, file)
	m.noSpaceInARow++
}

func (m *Import) isFull() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.noSpaceInARow >= maxNoSpaceInARow
}

func (m *Import) noteSuccess() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noSpaceInARow = 0
}

// retryPostponed tries the postponed files again, with one worker and the smallest first.
func (m *Import) retryPostponed() {
	m.noSpaceInARow = 0
	slices.SortStableFunc(m.postponed, func(a, b original) int { return cmp.Compare(a.size, b.size) })
	b := m.newBatch(func(file original, err error) {
		m.noSpaceInARow++
		if m.isFull() {
			m.stop(err)
		}
		m.report(pathError("copy", m.from.path(file.names[0]), errNoRoom), file.names...)
	})
	for i := 0; i < len(m.postponed) && m.ctx.Err() == nil; i++ {
		b.add(m.postponed[i])
	}
	b.finish()
}

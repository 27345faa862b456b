// Package scrub reads every stored block from the disk or the bucket, and mends those that are damaged.
//
// A scrub has two parts. The first goes through the segments in the order of their numbers, and through each from front to
// back (walk.go). It mends what it can at once (mend.go), and notes the segments in which damage remains. The second part
// reads those segments again, and names the files that stay damaged. So the state of a scrub is only a position, some
// counts and a bounded list of segments (state.go), and any process can continue from it.
//
// A scrub holds no lock of the volume and pins nothing while it reads, so files change and the cleaner works as usual. It
// ends with the segment that was the newest when it began. A block that is moved beyond that has just been checked and
// written anew.
//
// One scrub runs at a time. A command takes over from the one in the background (background.go), at its position.
package scrub

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/check"
	"github.com/gpufs/gpufs/internal/jobs/heal"
	"github.com/gpufs/gpufs/internal/sys/wait"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// Job scrubs one volume.
type Job struct {
	// BatchBytes is about how much one step reads, and ListedBlocks how many blocks are put in order at a time. Tests lower them.
	BatchBytes, ListedBlocks int
	// SaveInterval is how often the position is committed.
	SaveInterval time.Duration

	txn    *txn.Manager
	files  *vfs.FS
	healer *heal.Job

	// running is held throughout a scrub, and comes before all locks of the volume.
	running                wait.Mutex
	readBytes, healedCount atomic.Int64

	mu    sync.Mutex // guards all below, and is a leaf
	state state
	// active is set while a scrub runs. problem is why the last attempt has failed, or nil.
	active  bool
	problem error
	background
}

// Report is the result of a scrub.
type Report struct {
	Summary
	// Resumed is set if an earlier call had begun the scrub.
	Resumed bool
	// Files has the files that stay damaged.
	Files []check.DamagedFile
	// BackupProblem is why the volume's own backup does not open, or nil.
	BackupProblem error
}

// Status describes the scrubs of a volume.
type Status struct {
	// Interval is zero unless scrubs run in the background.
	Interval time.Duration
	Running  bool
	// Current is the scrub that is running or was interrupted, and Last the latest that has ended. Either may be nil.
	Current, Last *Summary
	// Problem is why the last attempt has failed, or nil.
	Problem error
	// ReadBytes and HealedBlocks count since the volume was opened.
	ReadBytes, HealedBlocks int64
}

// New returns a job that does nothing until Run or Start is called.
func New(m *txn.Manager, files *vfs.FS, healer *heal.Job) *Job {
	j := &Job{BatchBytes: 4 << 20, ListedBlocks: 1 << 18, SaveInterval: 10 * time.Second, txn: m, files: files, healer: healer}
	if m.Store.Remote {
		// Each request costs time and money.
		j.BatchBytes = 16 << 20
	}
	j.BatchBytes = min(j.BatchBytes, m.Blocks.Memory.BatchBytes/2)
	j.state = readState(m)
	if m.ReadOnly() {
		// An unfinished scrub is the writer's.
		j.state.Current = nil
	}
	return j
}

// Status never waits for a scrub, a commit or the store.
func (j *Job) Status() Status {
	j.mu.Lock()
	defer j.mu.Unlock()
	s := Status{
		Interval: j.interval, Running: j.active, Last: j.state.Last, Problem: j.problem,
		ReadBytes: j.readBytes.Load(), HealedBlocks: j.healedCount.Load(),
	}
	if j.state.Current != nil {
		s.Current = &j.state.Current.Summary
	}
	return s
}

// Run finishes the scrub that was interrupted, or else makes a new one. It heals from a backup, or from the volume's own if
// that is nil. Damage is no error.
func (j *Job) Run(ctx context.Context, from *heal.Source, progress jobs.Progress) (Report, error) {
	defer j.suspendBackground()()
	if err := j.running.Lock(ctx); err != nil {
		return Report{}, err
	}
	defer j.running.Unlock()
	return j.runLocked(ctx, from, progress)
}

// scrub is one call's work on a scrub.
type scrub struct {
	*Job
	position
	from     *heal.Source
	progress jobs.Progress
	pacer    pacer
	buffer   []byte
	savedAt  time.Time
	// backupIsUnavailable is set once the backup has proved out of reach, so that not every batch waits for it.
	backupIsUnavailable bool
}

func (j *Job) runLocked(ctx context.Context, from *heal.Source, progress jobs.Progress) (Report, error) {
	j.mu.Lock()
	j.active = true
	current := j.state.Current
	j.mu.Unlock()

	s := &scrub{Job: j, from: from, progress: progress, pacer: newPacer(j.txn, j.files), savedAt: time.Now()}
	report, err := s.run(ctx, current)
	// A bucket may be out of reach, and a volume that is closing must not wait for it just to save a position.
	if err != nil && !j.txn.Store.Remote {
		j.txn.Report("saving the position of the scrub", s.save(context.WithoutCancel(ctx)))
	}
	if errors.Is(err, index.ErrDamaged) {
		err = fmt.Errorf("%w; unmount, and run gpufs fsck --repair", err)
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	j.active = false
	if ctx.Err() == nil {
		j.problem = err
	}
	report.Resumed = current != nil
	return report, err
}

func (s *scrub) run(ctx context.Context, current *position) (Report, error) {
	// A volume that has failed is scrubbed as of its last commit.
	_ = s.txn.Sync(ctx)
	if err := ctx.Err(); err != nil {
		return Report{}, err
	}
	segments, err := listSegments(s.txn)
	if err != nil {
		return Report{}, err
	}
	if current != nil {
		s.position = *current
	} else {
		s.position = startOf(segments)
	}
	s.publish()
	s.mendKeyFile()
	if err := s.checkAll(ctx, segments); err != nil {
		return Report{}, err
	}
	files, err := s.nameDamage(ctx)
	if err != nil {
		return Report{}, err
	}
	summary := s.finish(files)
	s.logResult(summary)
	report := Report{Summary: summary, Files: files}
	if err = s.save(ctx); err == nil && s.from == nil {
		// Otherwise a mistyped name or a wrong key would go unnoticed until the first damage.
		report.BackupProblem = s.healer.CheckBackup(ctx)
	}
	return report, err
}

// checkAll is the first part of a scrub.
func (s *scrub) checkAll(ctx context.Context, segments []segment) error {
	wanted := func(number uint64) bool { return number <= s.LastSegment }
	return s.walk(ctx, segments, wanted, s.Next, func(batch []blocks.Ref, next place) error {
		damaged, err := s.checkBatch(ctx, batch)
		if err != nil {
			return err
		}
		for _, d := range damaged {
			s.Suspects = s.Suspects.with(d.Segment)
		}
		s.Next, s.DamagedBlocks = next, s.DamagedBlocks+int64(len(damaged))
		s.Blocks, s.Bytes = s.Blocks+int64(len(batch)), s.Bytes+storedBytes(batch)
		s.TotalBytes = max(s.TotalBytes, s.Bytes)
		s.publish()
		if time.Since(s.savedAt) >= s.SaveInterval {
			return s.save(ctx)
		}
		return nil
	})
}

// nameDamage is the second part of a scrub. It finds out afresh what is damaged, since files may have been deleted or healed
// meanwhile, and a delta may be healable now that its base is intact.
func (s *scrub) nameDamage(ctx context.Context) ([]check.DamagedFile, error) {
	s.DamagedBlocks, s.NotHealed, s.backupIsUnavailable = 0, "", false
	if len(s.Suspects) == 0 {
		return nil, nil
	}
	// This makes deletions count. A volume that has failed stays at its last commit.
	_ = s.txn.Sync(ctx)
	segments, err := listSegments(s.txn)
	if err != nil {
		return nil, err
	}
	causes := map[index.BlockID]error{}
	isBase := false
	err = s.walk(ctx, segments, s.Suspects.has, place{}, func(batch []blocks.Ref, _ place) error {
		damaged, err := s.checkBatch(ctx, batch)
		for _, d := range damaged {
			causes[d.ID], isBase = d.cause, isBase || d.Dependants > 0
		}
		return err
	})
	if err == nil && isBase {
		err = s.addSpoiledDeltas(ctx, causes)
	}
	if err != nil {
		return nil, err
	}
	s.DamagedBlocks = int64(len(causes))
	if len(causes) == 0 {
		s.NotHealed = ""
		return nil, nil
	}
	return check.FilesWith(ctx, s.txn, causes)
}

// logResult names no file, because the daemon log is not encrypted.
func (s *scrub) logResult(r Summary) {
	log := s.txn.Logger().With("blocks", r.Blocks, "bytes", r.Bytes, "healed_blocks", r.HealedBlocks)
	if r.DamagedBlocks == 0 {
		log.Info("a scrub has ended")
		return
	}
	log.Error("a scrub has found damage that it could not heal; gpufs stats names the first files, and gpufs scrub all of them",
		"damaged_blocks", r.DamagedBlocks, "damaged_files", r.DamagedFiles, "reason", r.NotHealed)
}

func storedBytes(refs []blocks.Ref) (bytes int64) {
	for i := range refs {
		bytes += refs[i].Extent()
	}
	return bytes
}

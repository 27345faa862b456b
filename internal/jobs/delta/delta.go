// Package delta stores files as differences from similar ones.
//
// It goes through the files from the oldest to the newest. Package relatives plans each one's bases, from what source.go
// tells it. convert.go tries a few blocks of each match, and gives those that gain to several workers (worker.go), which
// decode blocks and their bases and encode them again.
//
// As with recompression, a block keeps its id and only gets a new payload, so clones and snapshots shrink too. The bytes
// behind an id never change, and a delta names its bases by id. So a file that changes or goes away meanwhile can make the
// work useless, but never wrong. The commit skips a delta whose base is gone or too deep.
//
// It works under the lock of package recompress.
package delta

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/blocks"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/recompress"
	"github.com/gpufs/gpufs/internal/relatives"
	"github.com/gpufs/gpufs/internal/sys/bitset"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// MinFileSize is the size below which a file neither gets a base nor serves as one, unless a user names the base.
const MinFileSize = relatives.MinFileSize

// ErrUnreadableBase is the error of a user's pass whose base that user may not read.
var ErrUnreadableBase = errors.New("you may not read the base, or it has been deleted; name another")

// Job makes deltas in one volume.
type Job struct {
	txn          *txn.Manager
	files        *vfs.FS
	recompressor *recompress.Job
}

// New returns a job that replaces payloads through the recompressor.
func New(m *txn.Manager, files *vfs.FS, recompressor *recompress.Job) *Job {
	return &Job{m, files, recompressor}
}

// run is one call of Run or Auto.
type run struct {
	*Job
	// pass has no trees in a call of Auto.
	pass    *jobs.Pass
	sources *sources
	catalog *relatives.Catalog
	// namedBase is the base that a user has named, or nil.
	namedBase *relatives.File
	claim     recompress.Claim
	// excluded and serving are the counts for jobs.Outcome.
	excluded, serving int64
	// sharedByOthersThan keeps the results of sharedByOthers.
	sharedByOthersThan map[uint32]bitset.Set[index.BlockID]
}

func (j *Job) newRun(ctx context.Context, pass *jobs.Pass, claim recompress.Claim) *run {
	const minCatalogBytes = 8 << 20
	r := &run{
		Job: j, pass: pass, sources: newSources(ctx, j.txn, j.files), claim: claim,
		sharedByOthersThan: map[uint32]bitset.Set[index.BlockID]{},
	}
	r.catalog = relatives.NewCatalog(max(j.txn.Blocks.Memory.Budget/32, minCatalogBytes), func(id uint64) *relatives.File {
		return r.sources.open(vfs.Ino(id))
	})
	return r
}

// Run converts the files in some trees. It changes no times. If base is zero, each file's bases are found among the older
// files with the same owner. Otherwise every file gets that base, which may be in a snapshot.
func (j *Job) Run(ctx context.Context, tops []vfs.Ino, base vfs.Ino, progress jobs.Progress) (jobs.Outcome, error) {
	pass := &jobs.Pass{Txn: j.txn, FS: j.files, Tops: tops}
	err := j.RunPass(ctx, pass, base, progress)
	return pass.Outcome, err
}

// RunPass is Run for a pass that may have a user. That user must be allowed to read the base.
func (j *Job) RunPass(ctx context.Context, pass *jobs.Pass, base vfs.Ino, progress jobs.Progress) error {
	if err := j.txn.Features().Require(features.Deltas); err != nil {
		return err
	}
	if pass.User != nil && base != 0 && !j.files.MayRead(pass.User, base) {
		return ErrUnreadableBase
	}
	r := j.newRun(ctx, pass, j.txn.Claims.Blocks)
	_, err := pass.Run(ctx, func() error {
		return r.withConverter(ctx, func(c *converter) error {
			err := r.convertTrees(ctx, c, base, progress)
			pass.Changed, pass.Unreadable = c.changed, c.unreadable.Load()+r.sources.damagedFiles
			pass.Excluded, pass.Serving = r.excluded, r.serving
			return err
		})
	})
	return err
}

func (r *run) convertTrees(ctx context.Context, c *converter, base vfs.Ino, progress jobs.Progress) error {
	minSize := int64(MinFileSize)
	if base != 0 {
		minSize, r.namedBase = 1, r.sources.open(base)
		if r.namedBase == nil {
			return cmp.Or(r.sources.failure(), errors.New("the base is not a regular file, or has been deleted; name another"))
		}
	}
	var files []listedFile
	var doneBytes, totalBytes int64
	err := r.pass.EachFile(func(attr vfs.Attr) error {
		if attr.Size >= minSize && attr.Ino != base {
			files = append(files, listed(attr))
		}
		return ctx.Err()
	})
	if err != nil {
		return err
	}
	files = oldestFirst(files)
	for _, file := range files {
		totalBytes += file.size
	}
	for _, file := range files {
		report := func(offset int64) error { return progress.Report(ctx, doneBytes+min(offset, file.size), totalBytes) }
		if err := r.convertFile(ctx, c, file.ino, report); err != nil {
			return err
		}
		if err := report(file.size); err != nil {
			return err
		}
		if err := c.rewriter.Yield(ctx); err != nil {
			return err
		}
		doneBytes += file.size
	}
	return nil
}

func (r *run) convertFile(ctx context.Context, c *converter, ino vfs.Ino, report func(offset int64) error) error {
	file := r.sources.open(ino)
	if file == nil || r.pass.User != nil && file.Owner != r.pass.User.UID {
		return r.sources.failure()
	}
	var plan relatives.Plan
	if r.namedBase == nil {
		if len(file.Tensors) == 0 {
			return r.sources.failure()
		}
		defer r.catalog.Add(file)
	}
	switch {
	case !r.allowsDeltas(ino):
		r.excluded++
	case r.namedBase != nil:
		plan = r.catalog.PlanAgainst(file, r.namedBase)
		if r.servesAsBase(file) {
			r.serving++
		}
	case r.hasWork(file):
		plan = r.findPlan(file)
	}
	if err := r.sources.failure(); err != nil {
		return err
	}
	return c.convert(ctx, file, plan, report)
}

// allowsDeltas is false for a file whose setting excludes the float codec, since recompression would undo its deltas.
func (j *Job) allowsDeltas(ino vfs.Ino) bool {
	return j.txn.Blocks.Effective(j.files.SettingOf(ino)).Floats
}

// Auto converts one file against any of some candidates, for work that nobody waits for. It asks for the candidates only if the
// file has tensors that are neither deltas nor bases yet, and ignores those of other owners. It commits only if the file is
// not committed or has found a base. On a full disk it fails without a line in the log.
func (j *Job) Auto(ctx context.Context, ino vfs.Ino, candidates func() ([]vfs.Ino, error)) error {
	if err := j.txn.Features().Require(features.Deltas); err != nil {
		return err
	}
	attr, err := j.files.Attr(ino)
	if err != nil || attr.Size < MinFileSize || ino.InSnapshot() || !j.allowsDeltas(ino) {
		return unlessStale(err)
	}
	if !attr.Committed {
		if err := j.txn.Sync(ctx); err != nil {
			return err
		}
	}
	r := j.newRun(ctx, new(jobs.Pass), j.txn.Claims.BlocksIfRoom)
	file := r.sources.open(ino)
	if file == nil || len(file.Tensors) == 0 || !r.hasWork(file) {
		return r.sources.failure()
	}
	others, err := candidates()
	if err != nil {
		return err
	}
	if err := r.addCandidates(file, others); err != nil {
		return err
	}
	plan := r.findPlan(file)
	if err := r.sources.failure(); err != nil || len(plan.Matches) == 0 {
		return err
	}
	return r.withConverter(ctx, func(c *converter) error {
		return c.convert(ctx, file, plan, func(int64) error { return ctx.Err() })
	})
}

func (r *run) addCandidates(file *relatives.File, candidates []vfs.Ino) error {
	var files []listedFile
	for _, ino := range candidates {
		attr, err := r.files.Attr(ino)
		if unlessStale(err) != nil {
			return err
		}
		if err == nil && uint64(ino) != file.ID && attr.UID == file.Owner && attr.Size >= MinFileSize {
			files = append(files, listed(attr))
		}
	}
	for _, f := range oldestFirst(files) {
		if candidate := r.sources.open(f.ino); candidate != nil && len(candidate.Tensors) > 0 {
			r.catalog.Add(candidate)
		}
	}
	return r.sources.failure()
}

// hasWork reports whether more than a few of a file's blocks are neither deltas nor bases. A few always stay so, such as those
// of its header.
func (r *run) hasWork(file *relatives.File) bool {
	const fewOutOf = 256
	all, free, _ := r.countBlocks(file)
	return free > all/fewOutOf
}

// servesAsBase reports whether most of a file's blocks cannot become deltas, because they are bases.
func (r *run) servesAsBase(file *relatives.File) bool {
	all, _, bases := r.countBlocks(file)
	return bases > all/2
}

// countBlocks counts a file's blocks. Those that are no deltas are either bases, or free to become deltas.
func (r *run) countBlocks(file *relatives.File) (all, free, bases int) {
	r.sources.fail(r.files.EachBlock(vfs.Ino(file.ID), func(_ int64, b blocks.Ref) error {
		all++
		switch {
		case b.Codec == codec.Delta:
		case b.Dependants > 0:
			bases++
		default:
			free++
		}
		return nil
	}))
	return all, free, bases
}

// listedFile is what a run keeps of each file that it has yet to visit.
type listedFile struct {
	ino         vfs.Ino
	size, mtime int64
}

func listed(attr vfs.Attr) listedFile {
	return listedFile{attr.Ino, attr.Size, attr.Mtime.UnixMicro()}
}

// oldestFirst sorts files, and keeps one name of each.
func oldestFirst(files []listedFile) []listedFile {
	slices.SortFunc(files, func(a, b listedFile) int { return cmp.Or(cmp.Compare(a.mtime, b.mtime), cmp.Compare(a.ino, b.ino)) })
	return slices.Compact(files)
}

func isRegular(attr vfs.Attr) bool { return vfs.FileType(attr.Mode) == syscall.S_IFREG }

// unlessStale is for work on a file that may have been deleted meanwhile.
func unlessStale(err error) error {
	if errors.Is(err, errno.Stale) {
		return nil
	}
	return err
}

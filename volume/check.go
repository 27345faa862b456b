package volume

import (
	"context"
	"errors"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/check"
	"github.com/gpufs/gpufs/internal/txn"
)

// Report is what a check found.
type Report struct {
	Inodes, Blocks, StoredBytes int64
	// IndexProblems and LogProblems are faults of the metadata. Repair rebuilds either of the two from the other.
	IndexProblems, LogProblems []string
	// Damaged has the files with blocks that cannot be read.
	Damaged []DamagedFile
	// SetAside has notes on files that recovery could not explain and has set aside. They do not make a report unclean.
	SetAside []string
}

// DamagedFile names the parts of a file that are lost.
type DamagedFile struct {
	Ino   Ino
	Paths []string // from the root, without a leading slash; none if the file is deleted
	Lost  []Range
	Cause string // of the first loss
}

// Range is a range of a file's bytes.
type Range struct {
	Offset, Length int64
}

// Clean reports whether nothing is wrong.
func (r *Report) Clean() bool { return len(r.IndexProblems)+len(r.LogProblems)+len(r.Damaged) == 0 }

// Check reads the log, every record of the index and every block. A volume in use is checked as it is at one commit, and
// goes on working meanwhile.
func (v *Volume) Check(progress Progress) (report Report, err error) {
	found, err := jobs.Run(v.ctx, v.scheduler, jobs.Check, func(ctx context.Context) (check.Report, error) {
		// A volume that has failed is checked as of its last commit.
		_ = v.txn.Sync(ctx)
		return check.Run(ctx, v.txn, jobs.Progress(progress))
	})
	damaged := convertAll(found.Damaged, func(f check.DamagedFile) DamagedFile {
		return DamagedFile{Ino(f.Ino), f.Paths, convertAll(f.Lost, func(r check.Range) Range { return Range(r) }), f.Cause}
	})
	return Report{found.Inodes, found.Blocks, found.StoredBytes, found.IndexProblems, found.LogProblems, damaged, found.SetAside}, err
}

// Inspect checks a store that is not open, and changes nothing in it.
func Inspect(store Store, options Options, progress Progress) (Report, error) {
	options.ReadOnly = true
	v, err := Open(store, options)
	if txn.IsMetadataDamage(err) {
		return Report{IndexProblems: []string{"the index cannot be brought up to date"}, LogProblems: []string{err.Error()}}, nil
	}
	if err != nil {
		return Report{}, err
	}
	report, err := v.Check(progress)
	if lost := v.txn.Recovery.LostCommits; lost != nil {
		report.LogProblems = append(report.LogProblems, lost.Error())
	}
	return report, errors.Join(err, v.Close())
}

// Repaired says what a repair did, and what it could not bring back.
type Repaired struct {
	Done, Lost []string
}

// Repair fixes the problems of the metadata that Inspect found. It calls setAside, which must keep a file's bytes, before
// it gives up any file that may hold something. Damaged blocks stay as they are.
func Repair(store Store, options Options, found Report, setAside func(blockstore.Name) error) (r Repaired, err error) {
	damage := txn.Damage{Index: len(found.IndexProblems) > 0, Log: len(found.LogProblems) > 0}
	repaired, err := txn.Repair(store.internal(), options.Log, damage, setAside)
	if err == nil && damage.Log {
		err = repaired.SettleIntentLog(store.internal(), options.forTxn())
	}
	return Repaired(repaired), err
}

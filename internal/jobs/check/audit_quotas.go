package check

import (
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// labelledDirectory is what the audit of quotas keeps of a directory.
type labelledDirectory struct {
	parent, label index.Ino
}

// quotas adds up the live tree's inodes for each user, group and directory quota, and compares the sums with the stored usage.
func (a *audit) quotas(keepGoing func() error) error {
	set, err := a.reader.Features()
	if err != nil || !features.Set(set).Has(features.Quotas) {
		return err
	}
	state := txn.State{Features: features.Set(set)}
	state.QuotaWork, err = a.reader.QuotaWork()
	if err != nil {
		return err
	}
	const inodesBetweenCalls = 4096
	charges, dirs, seen := txn.Charges{}, map[index.Ino]labelledDirectory{}, 0
	err = a.reader.Inodes(func(ino index.Ino, inode index.Inode) error {
		if state.CountsInode(ino) {
			charges.Add(&inode)
		}
		if vfs.FileType(inode.Mode) == syscall.S_IFDIR && inode.Links > 0 {
			dirs[ino] = labelledDirectory{inode.Parent, inode.Quota}
		}
		seen++
		if seen%inodesBetweenCalls == 0 {
			return keepGoing()
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := a.compareUsage(charges.ByQuota()); err != nil {
		return err
	}
	return a.labels(dirs, state.QuotaWork.Labelling == 0 && a.totals.Restoring == 0)
}

func (a *audit) compareUsage(counted map[quota.Key]quota.Amount) error {
	compare := func(key quota.Key, recorded quota.Amount) {
		if sum := counted[key]; recorded != sum {
			a.problem(fmt.Sprintf("usage of %v: recorded as %d bytes in %d files, counted as %d in %d", key, recorded.Bytes, recorded.Files, sum.Bytes, sum.Files))
		}
		delete(counted, key)
	}
	err := a.reader.QuotaUsages(func(key index.QuotaKey, recorded index.QuotaAmount) error {
		compare(txn.QuotaKey(key), quota.Amount(recorded))
		return nil
	})
	for key := range counted {
		compare(key, quota.Amount{})
	}
	return err
}

// labels checks that each directory is charged to the innermost quota above it. Other files may rightly have another label, if they
// have had names in two quotas.
func (a *audit) labels(dirs map[index.Ino]labelledDirectory, areSettled bool) error {
	hasQuota := map[index.Ino]bool{}
	err := a.reader.QuotaLimits(func(key index.QuotaKey, _ index.QuotaAmount) error {
		if txn.QuotaKey(key).Kind == quota.Directory {
			hasQuota[index.Ino(key.ID)] = true
		}
		return nil
	})
	if err != nil || !areSettled {
		return err
	}
	for _, ino := range slices.Sorted(maps.Keys(dirs)) {
		dir := dirs[ino]
		wanted := dirs[dir.parent].label
		if ino == txn.Root {
			wanted = 0
		} else if hasQuota[dir.parent] {
			wanted = dir.parent
		}
		a.compare("quota of directory", uint64(ino), int64(dir.label), int64(wanted))
	}
	return nil
}

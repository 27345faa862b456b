package volume

import (
	"errors"
	"fmt"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/txn"
	"github.com/gpufs/gpufs/internal/vfs"
)

// The quotas of the general workload are too large to refuse anything. They put counting and labelling beside all its other steps.
// quota_model_test.go has a workload that runs into its limits.

func directoryQuota(dir Ino) quota.Key { return quota.Key{Kind: quota.Directory, ID: uint64(dir)} }

func (r *rig) setQuota(key quota.Key, limit quota.Amount) error {
	return r.private().SetQuota(key, quota.Change{Bytes: &limit.Bytes, Files: &limit.Files})
}

// changeQuota starts with a store that lacks the feature.
func (w *workload) changeQuota() {
	dir := w.choose(true).ino
	limit := quota.Amount{Bytes: 1<<40 + int64(w.pick(9)), Files: quota.NoLimit}
	if !w.private().Features().Has(features.Quotas) {
		require.ErrorContains(w.t, w.setQuota(directoryQuota(dir), limit), "--enable quotas")
		w.durably(w.private().EnableFeatures(features.All()))
		return
	}
	if w.quotas[dir] != 0 {
		limit = quota.Unlimited
	}
	w.durably(w.setQuota(directoryQuota(dir), limit))
	w.quotas[dir] = limit.Bytes % quota.NoLimit
}

// quotaOver returns the innermost directory with a quota, from a directory on upwards.
func (w *workload) quotaOver(dir *plainFile) (innermost Ino) {
	w.root.each("", func(_ string, p *plainFile) {
		if w.quotas[p.ino] != 0 && p.holds(dir) {
			innermost = p.ino
		}
	})
	return innermost
}

// refusalOfLink asks the volume for the file's quota, since the model does not say which one a file with several names is in.
func (w *workload) refusalOfLink(p, dir *plainFile, got error) error {
	if w.files.HasQuotaWork() {
		return refusal(errors.Is(got, errCrossDevice), errCrossDevice)
	}
	attr, err := w.files.Attr(vfs.Ino(p.ino))
	require.NoError(w.t, err)
	return refusal(Ino(attr.Quota) != w.quotaOver(dir), errCrossDevice)
}

// describeQuotas lists the limits of a tree's directories. Zero stands for none.
func describeQuotas(root *plainFile, limitOf func(Ino) int64) (text string) {
	root.each("", func(path string, p *plainFile) {
		if p.children != nil && limitOf(p.ino) != 0 {
			text += fmt.Sprintf("quota of %s: %d\n", path, limitOf(p.ino))
		}
	})
	return text
}

func storedQuotas(v *Volume, root *plainFile) (string, error) {
	limits := map[Ino]int64{}
	err := v.txn.Index.QuotaLimits(func(key index.QuotaKey, limit index.QuotaAmount) error {
		if txn.QuotaKey(key).Kind == quota.Directory {
			limits[Ino(key.ID)] = limit.Bytes
		}
		return nil
	})
	return describeQuotas(root, func(dir Ino) int64 { return limits[dir] }), err
}

// checkLedger compares the usage that a volume enforces with the stored one, which Check compares with the inodes. All changes
// must be committed.
func checkLedger(v *Volume) error {
	if !v.private().Features().Has(features.Quotas) || v.Failure() != nil || v.files.AllocatedBytes() > 0 || !v.txn.IsIdle() {
		return nil
	}
	stored, err := txn.ReadLedger(v.txn.Index.Reader)
	if err != nil {
		return err
	}
	live, err := v.private().ListQuotas()
	for i := range live {
		live[i].Counting = false
	}
	if err == nil && !slices.Equal(live, stored.List()) {
		return fmt.Errorf("the ledger has %v, and the index %v", live, stored.List())
	}
	return err
}

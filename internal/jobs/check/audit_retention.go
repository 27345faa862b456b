package check

import (
	"slices"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/backup"
	"github.com/gpufs/gpufs/internal/txn"
)

// retention checks that the settings can be read, and that only a store with the feature has settings or kinds of snapshots.
func (a *audit) retention() error {
	hasSettings, err := a.reader.CheckSettings()
	if err != nil {
		return err
	}
	if err := backup.CheckSettings(a.reader); err != nil {
		a.problem(err.Error())
	}
	hasKinds := slices.ContainsFunc(a.trees.snapshots, func(s *txn.Snapshot) bool { return s.Kind != index.Manual })
	set, err := a.reader.Features()
	if err == nil && (hasSettings || hasKinds) && !features.Set(set).Has(features.Retention) {
		a.problem("there are settings, scheduled snapshots or kept copies, but the store lacks the feature retention")
	}
	return err
}

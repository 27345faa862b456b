package schedule

import (
	"fmt"
	"slices"

	"github.com/gpufs/gpufs/internal/text/spelling"
)

// AllKinds makes prune count the snapshots of every kind together.
const AllKinds = "all"

// PruneKinds has the name of each index.SnapshotKind, and AllKinds.
var PruneKinds = []string{"manual", "scheduled", "copy", AllKinds}

// CheckPruneKind returns an error unless the kind is empty or one of PruneKinds.
func CheckPruneKind(kind string) error {
	if kind != "" && !slices.Contains(PruneKinds, kind) {
		return fmt.Errorf("%q is no kind of snapshot; %s", kind, spelling.Advice(kind, PruneKinds...))
	}
	return nil
}

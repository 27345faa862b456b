package volume

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/jobs/retention"
)

// scheduleEpoch is where the tests' clock starts. It is a Monday.
var scheduleEpoch = time.Date(2026, 3, 2, 0, 0, 0, 0, time.UTC)

// followSchedule takes one step of a run of the schedule, since a whole run changes the volume more than once. The clock moves
// on by a day each time, so the model keeps simply the newest scheduled snapshots.
func (w *workload) followSchedule() {
	if !w.private().Features().Has(features.Retention) {
		require.ErrorContains(w.t, w.private().ChangeSchedule("daily=1"), "lacks the format feature retention")
		w.durably(w.private().EnableFeatures(features.All()))
		return
	}
	s := w.private().Schedule().Schedule
	if !s.IsOn() || w.pick(8) == 0 {
		require.NoError(w.t, w.private().ChangeSchedule(fmt.Sprint("daily=", 1+w.pick(2))))
		return
	}
	scheduled := slices.DeleteFunc(slices.Clone(w.kept), func(s plainSnapshot) bool { return !strings.HasPrefix(s.name, "auto-") })
	if len(scheduled) > s.Daily {
		_, err := w.snapshots.DeleteSet(background, retention.Expired(s, w.snapshotList(), time.UTC), nil)
		w.durably(err)
		w.kept = slices.DeleteFunc(w.kept, func(kept plainSnapshot) bool { return slices.Contains(scheduled[:len(scheduled)-s.Daily], kept) })
		return
	}
	take := func() string {
		w.days++
		name, err := w.retention.Take(background, s, scheduleEpoch.AddDate(0, 0, w.days))
		require.NoError(w.t, err)
		return name
	}
	if name := take(); name != "" {
		w.synced()
		w.keep(name)
		require.Empty(w.t, take(), "a snapshot though nothing has changed")
		return
	}
	require.Equal(w.t, scheduled[len(scheduled)-1].root.String(), w.root.String(), "no snapshot though a file has changed")
}

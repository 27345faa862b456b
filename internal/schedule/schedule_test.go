package schedule

import (
	"slices"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/require"
)

func TestChangesAreTakenAsPeopleTypeThem(t *testing.T) {
	old := Schedule{Hourly: 24, Daily: 7, MinFreePercent: 5}
	for change, want := range map[string]string{
		"":                           "hourly=24 daily=7 min_free=5%",
		"Weekly=4":                   "hourly=24 daily=7 weekly=4 min_free=5%",
		"hourly=0,daily=1,000":       "daily=1000 min_free=5%",
		"min-free=1.5 GB, hourly=48": "hourly=48 daily=7 min_free=1536M",
		"min_free=10 %":              "hourly=24 daily=7 min_free=10%",
		"min_free=off daily=":        "hourly=24",
		"hourly=0 daily=0":           "off",
		"OFF":                        "off",
	} {
		got, err := old.With(change)
		require.NoError(t, err, change)
		require.Equal(t, want, got.String(), change)
	}
	for change, says := range map[string]string{
		"dayly=7": "daily", "daily": `"daily" needs a value`, "daily=-1": `"-1"`, "daily=2w": `"2w"`, "daily=10001": `"10001"`,
		"daily=1.5": `"1.5"`, "daily=7 off": "alone", "min_free=10": `"10"`, "min_free=91%": `"91%"`, "min_free=lots": `"lots"`,
		"min_free=10G": "hourly=N", "24": `"24"`,
	} {
		_, err := Parse(change)
		require.ErrorContains(t, err, says, change)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("hourly=24,daily=1,000 min_free=1.5 GB")
	f.Add("weekly=1 min_free=10%")
	f.Fuzz(func(t *testing.T, text string) {
		if s, err := Parse(text); err == nil {
			again, err := Parse(s.String())
			require.NoError(t, err)
			require.Equal(t, s, again)
		}
	})
}

// history applies a schedule to a volume that changes all the time.
type history struct {
	Schedule
	times []time.Time
	taken int
}

func (h *history) at(now time.Time) {
	if len(h.times) > 0 && !h.IsDue(h.times[len(h.times)-1], now) {
		return
	}
	// Stored times have no zone.
	all := append(slices.Clone(h.times), now.UTC())
	h.times, h.taken = nil, h.taken+1
	for i, keep := range h.Keeps(all, now.Location()) {
		if keep {
			h.times = append(h.times, all[i])
		}
	}
}

func (h *history) run(from, to time.Time) {
	for now := from; now.Before(to); now = now.Add(15 * time.Minute) {
		h.at(now)
	}
}

func (h *history) list(zone *time.Location) (times []string) {
	for _, t := range h.times {
		times = append(times, t.In(zone).Format("Mon Jan 2 15:04"))
	}
	return times
}

func TestPeriodsAreThoseOfTheTimeZone(t *testing.T) {
	for _, name := range []string{"UTC", "Europe/Berlin", "Asia/Kathmandu", "America/Los_Angeles"} {
		zone, err := time.LoadLocation(name)
		require.NoError(t, err)
		// The stretch has the end of summer time, and a week that lies in two years.
		from, to := time.Date(2026, 10, 20, 0, 0, 0, 0, zone), time.Date(2027, 1, 6, 12, 0, 0, 0, zone)
		h := history{Schedule: Schedule{Hourly: 2, Daily: 3, Weekly: 4}}
		h.run(from, to)
		require.EqualValues(t, to.Sub(from).Hours(), h.taken, name)
		require.Equal(t, []string{
			"Sun Dec 20 23:00", "Sun Dec 27 23:00", "Sun Jan 3 23:00", "Mon Jan 4 23:00", "Tue Jan 5 23:00", "Wed Jan 6 10:00", "Wed Jan 6 11:00",
		}, h.list(zone), name)

		h = history{Schedule: Schedule{Weekly: 2}}
		h.run(from, to)
		require.Equal(t, []string{"Mon Dec 28 00:00", "Mon Jan 4 00:00"}, h.list(zone), name)
	}
}

func TestAJumpOfTheClockCostsOneSnapshot(t *testing.T) {
	start := time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)
	now := start.AddDate(0, 0, 10)
	for _, wrong := range []time.Time{time.Unix(0, 0).UTC(), start.AddDate(50, 0, 0)} {
		h := history{Schedule: Schedule{Daily: 5}}
		h.run(start, now)
		before := h.times
		h.at(wrong)
		require.Equal(t, append(before[1:], wrong), h.times)
		// The schedule goes on, and the snapshot with the wrong time expires in its turn.
		h.run(now, now.AddDate(0, 0, 5))
		require.Equal(t, now, h.times[0])
	}
}

package scrub

import (
	"encoding/json"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSuspectsKeepEverySegmentWithinTheirBound(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var set segmentRanges
	var added []uint64
	for range 1000 {
		added = append(added, 2*random.Uint64N(5000))
		set = set.with(added[len(added)-1])
		if len(added) <= maxSuspectRanges {
			require.False(t, set.has(added[len(added)-1]+1))
		}
	}
	require.Len(t, set, maxSuspectRanges)
	for _, number := range added {
		require.True(t, set.has(number))
	}
	require.Equal(t, segmentRanges{{4, 6}}, segmentRanges{}.with(5).with(6).with(4))
}

func TestScrubRestsOnlyWhileTheVolumeIsInUse(t *testing.T) {
	var count int64
	var hasChanges bool
	p := pacer{traffic: func() (int64, bool) { return count, hasChanges }}
	require.Zero(t, p.restAfter(time.Millisecond))
	count++
	require.Equal(t, 9*time.Millisecond, p.restAfter(time.Millisecond))
	require.Zero(t, p.restAfter(time.Millisecond))
	hasChanges = true
	require.Equal(t, maxRest, p.restAfter(time.Hour))
}

func TestWhenAScrubIsDue(t *testing.T) {
	now := time.Now()
	endedAgo := func(age time.Duration) state { return state{Last: &Summary{Ended: now.Add(-age)}} }
	require.Zero(t, state{}.timeUntilDue(time.Hour, now))
	require.Equal(t, 50*time.Minute, endedAgo(10*time.Minute).timeUntilDue(time.Hour, now))
	require.Negative(t, endedAgo(2*time.Hour).timeUntilDue(time.Hour, now))
	require.Zero(t, endedAgo(-1000*time.Hour).timeUntilDue(time.Hour, now), "the clock was wrong")
	require.Zero(t, state{Current: new(position), Last: &Summary{Ended: now}}.timeUntilDue(time.Hour, now))
}

func FuzzState(f *testing.F) {
	f.Add(`{"current":{"began":"2026-01-02T03:04:05Z","next":{"segment":3,"offset":9,"id":4},"suspects":[[9,2]]},"last":{"blocks":1}}`)
	f.Add(`{"current":[]}`)
	f.Fuzz(func(t *testing.T, text string) {
		s := parseState(text)
		if s.Current != nil {
			require.True(t, s.Current.Suspects.with(5).has(5))
		}
		encoded, err := json.Marshal(s)
		if err != nil {
			t.Skip("a time that Go reads but does not write")
		}
		again, err := json.Marshal(parseState(string(encoded)))
		require.NoError(t, err)
		require.JSONEq(t, string(encoded), string(again))
	})
}

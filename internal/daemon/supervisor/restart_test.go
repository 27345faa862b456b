package supervisor

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The programs false and true stand for the new and the old binary, so a daemon's exit status tells which was started.
func TestACrashedStandbyGetsOneMoreTryBeforeTheOldBinary(t *testing.T) {
	newBinary, err := openBinary("/bin/false")
	require.NoError(t, err)
	oldBinary, err := openBinary("/bin/true")
	require.NoError(t, err)
	for _, test := range []struct {
		farewell *message
		statuses []int
	}{{nil, []int{1, 0}}, {&message{Error: "refused"}, []int{0}}} {
		standby := &child{farewell: test.farewell}
		s := &supervisor{
			binary: oldBinary, hasServed: true, daemon: standby, unreaped: map[int]*child{}, events: make(chan event, 2),
			restart: &restartInProgress{standby: standby, binary: newBinary, state: json.RawMessage("{}")},
		}
		for _, want := range test.statuses {
			require.NoError(t, s.restart.failure)
			require.NoError(t, s.replaceDeadDaemon())
			var status unix.WaitStatus
			_, err := unix.Wait4(s.daemon.pid, &status, 0, nil)
			require.NoError(t, err)
			require.Equal(t, want, status.ExitStatus())
			(<-s.events).from.close()
		}
		require.ErrorContains(t, s.restart.failure, "could not take over")
	}
}

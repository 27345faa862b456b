package supervisor

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The programs false and true stand for the new and the old binary, so a daemon's exit status tells which was started.
func TestACrashedStandbyIsReplacedLikeAnyDaemonBeforeTheOldBinaryReturns(t *testing.T) {
	newBinary, err := openBinary("/bin/false")
	require.NoError(t, err)
	oldBinary, err := openBinary("/bin/true")
	require.NoError(t, err)
	refused, killed, crashed := child{farewell: &message{Error: "refused"}}, child{}, child{status: new(unix.WaitStatus(unix.SIGABRT))}
	// Only the last death of each row brings the old binary back.
	for _, deaths := range [][]child{
		{refused},
		slices.Repeat([]child{killed}, maxKills),
		slices.Repeat([]child{crashed}, maxFailures),
		append([]child{killed, refused}, slices.Repeat([]child{crashed}, maxFailures-1)...),
	} {
		s := &supervisor{
			binary: oldBinary, hasServed: true, unreaped: map[int]*child{}, events: make(chan event, 2),
			restart: &restartInProgress{binary: newBinary, state: json.RawMessage("{}")},
		}
		for i, dead := range deaths {
			s.daemon, s.restart.standby = &dead, &dead
			require.NoError(t, s.restart.failure)
			require.NoError(t, s.replaceDeadDaemon())
			var status unix.WaitStatus
			_, err := unix.Wait4(s.daemon.pid, &status, 0, nil)
			require.NoError(t, err)
			require.Equal(t, i == len(deaths)-1, status.ExitStatus() == 0)
			(<-s.events).from.close()
		}
		require.ErrorContains(t, s.restart.failure, "could not take over")
	}
}

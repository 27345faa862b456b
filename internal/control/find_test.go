package control

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/api"
)

// standing is a daemon's state, and its refusal of this client if there is one.
type standing struct {
	state   api.State
	refusal error
}

// findAmong runs a server for each standing, all with the same key, and returns what find makes of them. find tries them in order.
func findAmong(t *testing.T, daemons ...standing) (*Daemon, error) {
	key := "/test=" + rand.Text() + "/"
	for i, d := range daemons {
		status := api.Status{State: d.state}
		server := &Server{Describe: func() (api.Status, error) { return status, nil }, State: func() api.State { return d.state }}
		// A server never refuses its own process, so the handler has to.
		Handle(server, api.Describe, func(context.Context, *Call, api.None) (api.None, error) { return api.None{}, d.refusal })
		socket := fmt.Sprint(socketPrefix, key[1:], jsonKey[1:], i)
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, listener.Close()) })
		go server.accept(listener, socket)
	}
	return find(key, os.Geteuid())
}

func TestAServingDaemonCountsForMoreThanOneWithTheSameKeyThatIsFinishing(t *testing.T) {
	serving, wantsTicket := standing{api.Serving, nil}, standing{api.Serving, ticketNeeded(api.Serving)}
	for name, finishing := range map[string]standing{
		"that answers":        {api.Finishing, nil},
		"that wants a ticket": {api.Finishing, ticketNeeded(api.Finishing)},
		"of another user":     {api.Finishing, errWrongUser},
	} {
		t.Run(name, func(t *testing.T) {
			for _, order := range [][]standing{{wantsTicket, finishing}, {finishing, wantsTicket}} {
				_, err := findAmong(t, order...)
				require.ErrorContains(t, err, "as the user who mounted it")
			}
			for _, order := range [][]standing{{serving, finishing, wantsTicket}, {wantsTicket, finishing, serving}} {
				daemon, err := findAmong(t, order...)
				require.NoError(t, err)
				require.Equal(t, api.Serving, daemon.Status.State)
			}
		})
	}
}

func TestAFinishingDaemonIsFoundWithoutATicket(t *testing.T) {
	daemon, err := findAmong(t, standing{api.Finishing, ticketNeeded(api.Finishing)})
	require.NoError(t, err)
	require.Equal(t, api.Finishing, daemon.Status.State)
}

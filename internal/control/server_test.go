package control

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/api"
)

func TestPostponedCommandsWaitAndThenRun(t *testing.T) {
	var hasBegun atomic.Bool
	server := &Server{Describe: func() (api.Status, error) { return api.Status{State: api.Serving}, nil }}
	Handle(server, api.Describe, func(context.Context, *Call, api.None) (api.None, error) {
		if !hasBegun.Load() {
			t.Error("a command has run too early")
		}
		return api.None{}, nil
	})
	begin := server.Postpone()
	key := "/test=" + rand.Text() + "/"
	socket := fmt.Sprint(socketPrefix, key[1:], jsonKey[1:])
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	require.NoError(t, err)
	defer func() { require.NoError(t, listener.Close()) }()
	go server.accept(listener, socket)

	time.AfterFunc(100*time.Millisecond, func() {
		hasBegun.Store(true)
		begin()
	})
	_, err = find(key, os.Geteuid())
	require.NoError(t, err)
}

package engine

import (
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/cuda"
)

// These tests run on synctest's fake clock, so their delays take no real time.

var healthyDevice = failingDevice{afterCompress: succeed, afterDecompress: succeed}

// brokenDevice returns a device whose Compress returns batchErr, and whose Close returns closeErr.
func brokenDevice(batchErr, closeErr error) Device {
	return closingDevice{failingDevice{afterCompress: func([]codec.Block) error { return batchErr }, afterDecompress: succeed}, closeErr}
}

type closingDevice struct {
	failingDevice
	err error
}

func (d closingDevice) Close() error { return d.err }

// startAfter starts an Engine whose first attempt to open the device returns first and firstErr. Later attempts
// succeed.
func startAfter(first Device, firstErr error) (*Engine, *atomic.Int32) {
	opens := new(atomic.Int32)
	e, _ := Start(func() (Device, error) {
		if opens.Add(1) == 1 {
			return first, firstErr
		}
		return healthyDevice, nil
	}, false, slog.New(slog.DiscardHandler))
	return e, opens
}

// triggerRetry runs a batch, waits out the maximum retry delay, and runs another batch.
func triggerRetry(t *testing.T, e *Engine) {
	roundTrip(t, e, largeBatch)
	time.Sleep(maxRetryDelay)
	roundTrip(t, e, largeBatch)
	synctest.Wait()
}

func TestRetryWaitsUntilTheOldContextIsClosed(t *testing.T) {
	timeout := errors.New("the GPU did not answer")
	for name, start := range map[string]func(busy error) (*Engine, *atomic.Int32){
		"opening": func(busy error) (*Engine, *atomic.Int32) {
			return startAfter(nil, fmt.Errorf("%w, and %w", timeout, busy))
		},
		"working": func(busy error) (*Engine, *atomic.Int32) { return startAfter(brokenDevice(timeout, busy), nil) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				closed := make(chan error, 1)
				e, opens := start(&cuda.BusyError{Wait: func() error { return <-closed }})
				triggerRetry(t, e)
				require.EqualValues(t, 1, opens.Load())
				require.Contains(t, e.Status().Problem, "did not answer")

				closed <- nil
				synctest.Wait()
				roundTrip(t, e, largeBatch)
				synctest.Wait()
				require.EqualValues(t, 2, opens.Load())
				require.True(t, e.Status().OnGPU)
			})
		})
	}
}

func TestOnlyFailuresThatNeedANewProcessEndTheRetries(t *testing.T) {
	illegalAddress, outOfMemory := &cuda.Error{Code: 700}, &cuda.Error{Code: cuda.OutOfMemory}
	for name, c := range map[string]struct {
		device  Device
		openErr error
		ends    bool
	}{
		"sticky in a batch":          {device: brokenDevice(illegalAddress, nil), ends: true},
		"sticky in the self-test":    {openErr: fmt.Errorf("the self-test failed: %w", illegalAddress), ends: true},
		"context that stays open":    {device: brokenDevice(outOfMemory, outOfMemory), ends: true},
		"passing failure in a batch": {device: brokenDevice(outOfMemory, nil)},
		"no driver":                  {openErr: cuda.ErrNoDriver},
		"exclusive mode":             {openErr: cuda.ErrExclusive},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				e, opens := startAfter(c.device, c.openErr)
				triggerRetry(t, e)
				status := e.Status()
				require.Equal(t, !c.ends, status.OnGPU)
				require.Equal(t, c.ends, status.NeedsRemount)
				if c.ends {
					require.EqualValues(t, 1, opens.Load())
					require.Regexp(t, `CUDA error \d+; only a new daemon brings the GPU back, which gpufs restart starts$`, status.Problem)
				}
			})
		})
	}
}

func TestMountDoesNotWaitForASlowCompile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const compileTime = 2 * time.Minute
		var opens atomic.Int32
		e, err := Start(func() (Device, error) {
			opens.Add(1)
			time.Sleep(compileTime)
			return healthyDevice, nil
		}, true, slog.New(slog.DiscardHandler))
		require.ErrorContains(t, err, "compiling the kernels")
		roundTrip(t, e, largeBatch)
		require.False(t, e.Status().OnGPU)

		time.Sleep(compileTime)
		require.True(t, e.Status().OnGPU)
		require.EqualValues(t, 1, opens.Load())
	})
}

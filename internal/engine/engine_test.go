package engine

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/gpu"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// failingDevice works on the CPU, and then calls a hook that can corrupt the result. Package gpu tests that each fault
// of a real device shows in one of the ways that these hooks imitate.
type failingDevice struct {
	codec.CPU
	afterCompress, afterDecompress func([]codec.Block) error
}

func succeed([]codec.Block) error { return nil }

func (d failingDevice) Compress(blocks []codec.Block, setting codec.Setting) error {
	return errors.Join(d.CPU.Compress(blocks, setting), d.afterCompress(blocks))
}

func (d failingDevice) Decompress(blocks []codec.Block) error {
	return errors.Join(d.CPU.Decompress(blocks), d.afterDecompress(blocks))
}

func (failingDevice) Name() string           { return "test" }
func (failingDevice) Counters() gpu.Counters { return gpu.Counters{DeviceBytes: 1} }
func (failingDevice) Close() error           { return nil }

const largeBatch = minGPUBatchBytes/codec.MaxBlockSize + 1

func plain(i int) []byte { return sample.Text.Make(uint64(i), codec.MaxBlockSize) }

func compress(t *testing.T, e *Engine, count int) []codec.Block {
	blocks := make([]codec.Block, count)
	for i := range blocks {
		blocks[i] = codec.Block{Plain: plain(i), PlainSum: codec.Checksum(plain(i))}
	}
	require.NoError(t, e.Compress(blocks, codec.Setting{Codec: codec.LZ4, Level: codec.DefaultLevel}))
	for i := range blocks {
		require.Equal(t, plain(i), blocks[i].Plain)
		blocks[i].Plain = make([]byte, codec.MaxBlockSize)
	}
	return blocks
}

func roundTrip(t *testing.T, e *Engine, count int) {
	blocks := compress(t, e, count)
	require.NoError(t, e.Decompress(blocks))
	for i, b := range blocks {
		require.NoError(t, b.Err)
		require.Equal(t, plain(i), b.Plain)
	}
}

func startWith(t *testing.T, device failingDevice) *Engine {
	e, err := Start(func() (Device, error) { return device, nil }, true, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	return e
}

func TestOnlyLargeBatchesGoToTheGPU(t *testing.T) {
	e := startWith(t, failingDevice{afterCompress: succeed, afterDecompress: succeed})
	roundTrip(t, e, 1)
	roundTrip(t, e, largeBatch)
	require.Equal(t, Status{OnGPU: true, GPUName: "test", CPU: Work{1, 1}, GPU: Work{largeBatch, largeBatch}, Device: gpu.Counters{DeviceBytes: 1}}, e.Status())
}

func TestFailedBatchIsRedoneOnTheCPU(t *testing.T) {
	failure := errors.New("launch failure")
	for name, device := range map[string]failingDevice{
		"compressing": {afterDecompress: succeed, afterCompress: func(blocks []codec.Block) error {
			blocks[0].KeepPlain()
			clear(blocks[1].Stored)
			return failure
		}},
		"decoding": {afterCompress: succeed, afterDecompress: func(blocks []codec.Block) error {
			clear(blocks[0].Plain)
			return failure
		}},
		"wrong decoded bytes": {afterCompress: succeed, afterDecompress: func(blocks []codec.Block) error {
			clear(blocks[3].Plain)
			blocks[3].Err = codec.ErrDamaged
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			e := startWith(t, device)
			roundTrip(t, e, largeBatch)
			roundTrip(t, e, largeBatch)
			status := e.Status()
			require.False(t, status.OnGPU)
			require.NotEmpty(t, status.Problem)
			require.EqualValues(t, 1, status.Fallbacks)
		})
	}
}

func TestRealDamageDoesNotFailTheGPU(t *testing.T) {
	e := startWith(t, failingDevice{afterCompress: succeed, afterDecompress: succeed})
	blocks := compress(t, e, largeBatch)
	blocks[2].Stored[5]++
	require.NoError(t, e.Decompress(blocks))
	require.ErrorIs(t, blocks[2].Err, codec.ErrDamaged)
	require.True(t, e.Status().OnGPU)
}

func TestDisagreementAboutAnUntrustedPayloadDoesNotFailTheGPU(t *testing.T) {
	e := startWith(t, failingDevice{afterCompress: succeed, afterDecompress: func(blocks []codec.Block) error {
		clear(blocks[3].Plain)
		blocks[3].Err = codec.ErrStream
		return nil
	}})
	blocks := compress(t, e, largeBatch)
	blocks[3].Untrusted = true
	require.NoError(t, e.Decompress(blocks))
	require.NoError(t, blocks[3].Err)
	require.Equal(t, plain(3), blocks[3].Plain)
	require.True(t, e.Status().OnGPU)
	require.Zero(t, e.Status().Fallbacks)
}

func TestFullGPUIsTriedAgainLater(t *testing.T) {
	var opens atomic.Int32
	e, err := Start(func() (Device, error) {
		if opens.Add(1) == 1 {
			return nil, errors.New("out of memory")
		}
		return failingDevice{afterCompress: succeed, afterDecompress: succeed}, nil
	}, true, slog.New(slog.DiscardHandler))
	require.ErrorContains(t, err, "out of memory")
	roundTrip(t, e, largeBatch)
	require.EqualValues(t, 1, opens.Load())

	e.now = func() time.Time { return time.Now().Add(firstRetryDelay) }
	roundTrip(t, e, largeBatch)
	require.Eventually(t, func() bool { return e.Status().OnGPU }, time.Minute, time.Millisecond)
	require.Empty(t, e.Status().Problem)
}

func TestIdleGPUIsClosedAndReopened(t *testing.T) {
	var opens atomic.Int32
	e, err := Start(func() (Device, error) {
		opens.Add(1)
		return failingDevice{afterCompress: succeed, afterDecompress: succeed}, nil
	}, true, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	e.mu.Lock()
	e.current.idle.Reset(0)
	e.mu.Unlock()
	require.Eventually(t, func() bool { return e.Status().Device.DeviceBytes == 0 }, time.Minute, time.Millisecond)
	require.True(t, e.Status().OnGPU)

	for e.Status().GPU.Compressed == 0 {
		roundTrip(t, e, largeBatch)
	}
	require.EqualValues(t, 2, opens.Load())
	require.Zero(t, e.Status().Fallbacks)
}

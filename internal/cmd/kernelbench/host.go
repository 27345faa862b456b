package main

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/gpu"
	"github.com/gpufs/gpufs/internal/peers"
)

var errWrongBytes = errors.New("the decoded bytes differ from the input")

var libraryLevels = map[codec.Codec][]int{codec.LZ4: {1, 9}, codec.Zstd: {1, 3, 6, 9}, codec.Deflate: {1, 6}}

// hostContenders take their input from host memory, and put their output there.
func hostContenders(settings []codec.Setting) []contender {
	var contenders []contender
	cores := runtime.GOMAXPROCS(0)
	if lib, err := peers.LoadLibrary(settings[0].Codec); err != nil {
		leaveOut("a CPU library", err)
	} else {
		for _, level := range libraryLevels[settings[0].Codec] {
			name := fmt.Sprintf("%s %d, %d threads", lib.Name, level, cores)
			contenders = append(contenders, contender{name, func(data []byte, _ int) (result, error) {
				return timeOnHost(data, 1, cores, func(blocks []codec.Block) error {
					blocks[0].Stored = lib.Compress(blocks[0].Stored[:cap(blocks[0].Stored)], blocks[0].Plain, level)
					return nil
				}, func(blocks []codec.Block) error {
					lib.Decompress(blocks[0].Plain, blocks[0].Stored)
					return nil
				})
			}})
		}
	}
	for _, setting := range settings {
		timeEngine := func(engine codec.Engine, data []byte, batch, callers int) (result, error) {
			compress := func(blocks []codec.Block) error { return engine.Compress(blocks, setting) }
			return timeOnHost(data, batch, callers, compress, engine.Decompress)
		}
		contenders = append(contenders, contender{"CPU engine " + label(setting), func(data []byte, batch int) (result, error) {
			return timeEngine(codec.CPU{}, data, batch, 1)
		}})
		if haveGPU {
			contenders = append(contenders, contender{"GPU engine " + label(setting), func(data []byte, batch int) (result, error) {
				engine, err := gpu.Open(gpu.Options{Device: *device, Pinned: data})
				if err != nil {
					return result{}, err
				}
				r, err := timeEngine(engine, data, batch, 4)
				return r, errors.Join(err, engine.Close())
			}})
		}
	}
	return contenders
}

func timeOnHost(data []byte, batch, callers int, compress, decompress func([]codec.Block) error) (r result, err error) {
	var blocks []codec.Block
	for plain := range slices.Chunk(data, blockSize) {
		blocks = append(blocks, codec.Block{
			Plain: plain, PlainSum: codec.Checksum(plain), Stored: make([]byte, peers.Bound(blockSize)),
		})
	}
	batches := slices.Collect(slices.Chunk(blocks, batch))
	pass := func(work func([]codec.Block) error) func() (time.Duration, error) {
		return func() (time.Duration, error) {
			var next atomic.Int64
			var running sync.WaitGroup
			errs, start := make([]error, callers), time.Now()
			for caller := range callers {
				running.Go(func() {
					for i := next.Add(1); int(i) <= len(batches) && errs[caller] == nil; i = next.Add(1) {
						errs[caller] = work(batches[i-1])
					}
				})
			}
			running.Wait()
			return time.Since(start), errors.Join(errs...)
		}
	}

	if r.compress, err = median(pass(compress)); err != nil {
		return r, err
	}
	decoded := make([]byte, len(data))
	for i := range blocks {
		r.stored += min(len(blocks[i].Stored), len(blocks[i].Plain))
		blocks[i].Plain = decoded[i*blockSize:][:len(blocks[i].Plain)]
	}
	if r.decompress, err = median(pass(decompress)); err == nil && !bytes.Equal(data, decoded) {
		err = errWrongBytes
	}
	return r, err
}

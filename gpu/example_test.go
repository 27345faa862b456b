package gpu_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/gpu"
)

// This compresses a batch into Zstandard frames and back. It needs a GPU.
func Example() {
	engine, err := gpu.Open(gpu.Options{})
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = engine.Close() }()

	inputs := [][]byte{bytes.Repeat([]byte("to and fro, "), 1000), []byte("short")}
	frames, err := engine.Encode(codec.Zstd, codec.DefaultLevel, inputs)
	if err != nil {
		log.Print(err)
		return
	}
	outputs, err := engine.Decode(codec.Zstd, frames, []int{len(inputs[0]), len(inputs[1])})
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Printf("%d bytes became %d, and came back: %t\n", len(inputs[0]), len(frames[0]), bytes.Equal(inputs[0], outputs[0]))
}

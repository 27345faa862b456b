// Package hostgpu is a cuda.Context for tests. It runs the real kernels on the CPU, in a child process under
// AddressSanitizer and UndefinedBehaviorSanitizer, so a kernel that touches memory outside its buffers causes an error.
//
// Each context owns one child process. Its mutex lets only one request at a time use the pipes to that process.
package hostgpu

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/gpufs/gpufs/internal/cuda"
)

// Build compiles kernels/host into dir, and returns an Opener that runs it.
func Build(dir string) (cuda.Opener, error) {
	sources, err := findSources()
	if err != nil {
		return nil, err
	}
	program := filepath.Join(dir, "hostgpu")
	compile := exec.Command("g++", "-std=c++20", "-O2", "-g1", "-Wall", "-fno-strict-aliasing", "-fcf-protection=none",
		"-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0",
		"-o", program, "host/device.cc", "host/simt.cc")
	compile.Dir = sources
	if output, err := compile.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("building the kernels for the host needs g++ (scripts/test installs it): %w\n%s", err, output)
	}
	return func(int, string) (cuda.Context, error) { return start(program) }, nil
}

// findSources looks for the kernels folder upwards from the working directory, which go test sets to the package's folder.
func findSources() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "kernels/host/device.cc")); err == nil {
			return filepath.Join(dir, "kernels"), nil
		}
	}
	return "", errors.New("the sources of the kernels were not found; run the tests inside the repository")
}

// request must match Request in kernels/host/device.cc.
type request struct {
	Operation                    uint64
	Address, Size                uint64
	Blocks, Threads, SharedBytes uint64
	Arguments                    cuda.Arguments
	Kernel                       [32]byte
}

const (
	allocate = iota
	copyUp
	copyDown
	launch
)

// context runs each call synchronously, so streams and events have nothing to order.
type context struct {
	mu      sync.Mutex // guards the fields below
	process *exec.Cmd
	in      io.WriteCloser
	out     io.Reader
	kernels []string
	events  []time.Time
}

func start(program string) (cuda.Context, error) {
	c := &context{process: exec.Command(program)}
	c.process.Env = append(os.Environ(), "ASAN_OPTIONS=detect_leaks=0")
	c.process.Stderr = os.Stderr
	var inErr, outErr error
	c.in, inErr = c.process.StdinPipe()
	c.out, outErr = c.process.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	return c, c.process.Start()
}

func (c *context) call(r request, send, receive []byte) (address cuda.Pointer, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err = binary.Write(c.in, binary.NativeEndian, r)
	if err == nil {
		_, err = c.in.Write(send)
	}
	if err == nil {
		_, err = io.ReadFull(c.out, receive)
	}
	if err == nil {
		err = binary.Read(c.out, binary.NativeEndian, &address)
	}
	if err != nil {
		return 0, fmt.Errorf("the host build of the kernels died: %w", err)
	}
	return address, nil
}

func (c *context) Card() cuda.Card {
	return cuda.Card{Name: "host build", Multiprocessors: 2, SharedMemory: 227 << 10}
}

func (c *context) Close() error { return errors.Join(c.in.Close(), c.process.Wait()) }

func (c *context) Bind() error                                    { return nil }
func (c *context) Pin([]byte) error                               { return nil }
func (c *context) Wait(cuda.Event) error                          { return nil }
func (c *context) NewStream() (cuda.Stream, error)                { return 0, nil }
func (c *context) Occupancy(cuda.Function, int, int) (int, error) { return 1, nil }

func (c *context) Function(name string) (cuda.Function, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.kernels = append(c.kernels, name)
	return cuda.Function(len(c.kernels) - 1), nil
}

func (c *context) Allocate(size int) (cuda.Pointer, error) {
	return c.call(request{Operation: allocate, Size: uint64(size)}, nil, nil)
}

func (c *context) CopyUp(to cuda.Pointer, from []byte, _ cuda.Stream) error {
	_, err := c.call(request{Operation: copyUp, Address: uint64(to), Size: uint64(len(from))}, from, nil)
	return err
}

func (c *context) CopyDown(to []byte, from cuda.Pointer, _ cuda.Stream) error {
	_, err := c.call(request{Operation: copyDown, Address: uint64(from), Size: uint64(len(to))}, nil, to)
	return err
}

func (c *context) Launch(f cuda.Function, shape cuda.Shape, args cuda.Arguments, _ cuda.Stream) error {
	r := request{
		Operation: launch, Arguments: args,
		Blocks: uint64(shape.Blocks), Threads: uint64(shape.Threads), SharedBytes: uint64(shape.SharedBytes),
	}
	c.mu.Lock()
	copy(r.Kernel[:], c.kernels[f])
	c.mu.Unlock()
	_, err := c.call(r, nil, nil)
	return err
}

func (c *context) NewEvent() (cuda.Event, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events = append(c.events, time.Time{})
	return cuda.Event(len(c.events) - 1), nil
}

func (c *context) Record(e cuda.Event, _ cuda.Stream) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events[e] = time.Now()
	return nil
}

func (c *context) Elapsed(from, to cuda.Event) (time.Duration, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.events[to].Sub(c.events[from]), nil
}

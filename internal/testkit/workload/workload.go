// Package workload has programs that use a filesystem and check every result, for tests that disturb the filesystem
// meanwhile. No call may fail unexpectedly, take effect twice, or return stale or wrong bytes.
//
// Each workload runs in a process of its own. It then has its own working directory, and a page fault that hangs cannot
// stop the test's garbage collector. The process and the test talk through standard input and output:
//
//  1. The process works in steps, and prints Stepped after each.
//  2. When it reads a byte, it verifies its files, closes them all, and prints Released. The test can now remount.
//  3. When its input ends, it verifies its files again, and exits.
package workload

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
)

// These are the bytes that a workload prints.
const (
	Stepped  = '.'
	Released = '\n'
)

// Kind selects a workload.
type Kind string

// The kinds are described at the types that implement them.
const (
	Model    Kind = "model"
	Names    Kind = "names"
	Stream   Kind = "stream"
	SQLite   Kind = "sqlite"
	Fsx      Kind = "fsx"
	Fsstress Kind = "fsstress"
)

// Config describes one workload.
type Config struct {
	Kind Kind
	Seed uint64
	// Dir is an empty directory in the filesystem under test, and Reference is one in a filesystem that is left in peace.
	Dir, Reference string
	// Syncs lets Model and SQLite call fsync. Fsx and Fsstress always do.
	Syncs bool
	// FileSize is the size of Stream's files. If it is zero, each file grows until the disk is full.
	FileSize int64
	// Program is the path of fsx or fsstress.
	Program string
}

type workload interface {
	step() error
	// verify compares all files with what they should hold.
	verify() error
}

// Run is the main function of a workload's process.
func Run(config Config) error {
	w, err := newWorkload(config)
	if err != nil {
		return err
	}
	stop := make(chan struct{})
	go func() {
		// The end of the input stops the work too.
		_, _ = os.Stdin.Read(make([]byte, 1))
		close(stop)
	}()
	for steps := 0; !isClosed(stop); steps++ {
		if err := w.step(); err != nil {
			return fmt.Errorf("step %d: %w", steps, err)
		}
		fmt.Printf("%c", Stepped)
	}
	if err := w.verify(); err != nil {
		return fmt.Errorf("after the last step: %w", err)
	}
	if closer, holdsFiles := w.(io.Closer); holdsFiles {
		if err := closer.Close(); err != nil {
			return fmt.Errorf("closing its files: %w", err)
		}
	}
	fmt.Printf("%c", Released)
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		return err
	}
	if err := w.verify(); err != nil {
		return fmt.Errorf("after the remount: %w", err)
	}
	return nil
}

func newWorkload(config Config) (workload, error) {
	random := rand.New(rand.NewPCG(config.Seed, 0))
	switch config.Kind {
	case Model:
		return newModel(config, random)
	case Names:
		return &names{Config: config}, nil
	case Stream:
		return newStream(config), nil
	case SQLite:
		return newSQLite(config)
	case Fsx:
		return &fsx{config, random}, nil
	case Fsstress:
		return &fsstress{config, random}, nil
	}
	return nil, fmt.Errorf("there is no workload %q", config.Kind)
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

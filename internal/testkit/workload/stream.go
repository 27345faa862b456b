package workload

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

const (
	chunkSize     = 1 << 20
	chunksPerStep = 8
)

// stream writes a large file without ever syncing it, so the daemon has many batches that are stored but uncommitted. It
// then reads the file back, deletes it and starts another.
type stream struct {
	Config
	noise, chunk []byte
	// generation counts the files. file is the current one, or nil between two.
	generation uint64
	file       *os.File
	written    int64
	isComplete bool
}

func newStream(config Config) *stream {
	noise := slices.Concat(sample.Text.Make(config.Seed, 2*chunkSize), sample.Random.Make(config.Seed, chunkSize), sample.BFloat16.Make(config.Seed, chunkSize))
	return &stream{Config: config, noise: noise, chunk: make([]byte, chunkSize)}
}

func (s *stream) path() string { return filepath.Join(s.Dir, "stream") }

// chunkAt returns the chunk that belongs at an offset. Each page names its file and offset, so that no two are equal.
func (s *stream) chunkAt(offset int64) []byte {
	copy(s.chunk, s.noise[offset%int64(len(s.noise)):])
	for page := 0; page < chunkSize; page += 4096 {
		binary.LittleEndian.PutUint64(s.chunk[page:], s.generation<<40+uint64(offset)+uint64(page))
	}
	return s.chunk
}

func (s *stream) step() (err error) {
	if s.isComplete {
		if err := s.verify(); err != nil {
			return err
		}
		if err := errors.Join(s.Close(), os.Remove(s.path())); err != nil {
			return err
		}
		s.generation, s.written, s.isComplete = s.generation+1, 0, false
	}
	if s.file == nil {
		s.file, err = os.OpenFile(s.path(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if err != nil {
			return s.unlessMeantToFill(err)
		}
	}
	for range chunksPerStep {
		count, err := s.file.Write(s.chunkAt(s.written))
		s.written += int64(count)
		if err != nil || s.FileSize > 0 && s.written >= s.FileSize {
			s.isComplete = true
			return s.unlessMeantToFill(err)
		}
	}
	return nil
}

func (s *stream) unlessMeantToFill(err error) error {
	if s.FileSize == 0 && errors.Is(err, unix.ENOSPC) {
		return nil
	}
	return err
}

func (s *stream) verify() (err error) {
	file, err := os.OpenFile(s.path(), os.O_RDONLY|unix.O_DIRECT, 0)
	if s.written == 0 && errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	stat, err := freshStat(int(file.Fd()), "")
	if err != nil {
		return err
	}
	// A write that finds the disk full may have stored some of its blocks.
	if excess := int64(stat.Size) - s.written; excess < 0 || excess > 0 && s.FileSize > 0 || excess > chunkSize {
		return fmt.Errorf("file %d has %d bytes, but %d were written", s.generation, stat.Size, s.written)
	}
	buffer := make([]byte, chunkSize)
	for offset := int64(0); offset < s.written; offset += chunkSize {
		got := buffer[:min(chunkSize, s.written-offset)]
		_, err := file.ReadAt(got, offset)
		if err = errors.Join(err, compareBytes(got, s.chunkAt(offset)[:len(got)])); err != nil {
			return fmt.Errorf("file %d at offset %d: %w", s.generation, offset, err)
		}
	}
	return nil
}

// Close closes the current file.
func (s *stream) Close() (err error) {
	if s.file != nil {
		err = s.file.Close()
	}
	s.file = nil
	return err
}

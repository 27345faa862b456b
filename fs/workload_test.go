package fs

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const workloadVariable = "GPUFS_TEST_WORKLOAD"

// runWorkload uses a directory until its input ends, and panics at the first error or wrong byte. It leaves no file.
func runWorkload(dir string) {
	var ended atomic.Bool
	var workers sync.WaitGroup
	for i := range 6 {
		work := []func(string, func() bool){mixWritesAndMappings, mixWritesAndMappings, changeNames}[i%3]
		workers.Go(func() { work(fmt.Sprintf("%s/%d", dir, i), ended.Load) })
	}
	must(io.ReadAll(os.Stdin))
	ended.Store(true)
	workers.Wait()
	os.Exit(0)
}

// mixWritesAndMappings makes notifications wait for requests. Direct writes change the first half of some pages, while a mapping
// keeps those pages dirty or locked through their second half.
func mixWritesAndMappings(path string, hasEnded func() bool) {
	const pages, page = 4, 4096
	file := must(os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644))
	check(file.Truncate(pages * page))
	direct := must(os.OpenFile(path, os.O_WRONLY, 0))
	mapping := must(unix.Mmap(int(file.Fd()), 0, pages*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	var mapper sync.WaitGroup
	mapper.Go(func() {
		// The kernel makes the stores. A page fault in Go code would stop the garbage collector, and so all goroutines.
		zeros := must(os.Open("/dev/zero"))
		for i := 0; !hasEnded(); i++ {
			must(zeros.Read(mapping[i%pages*page+page/2:][:1]))
			time.Sleep(20 * time.Microsecond)
		}
	})
	got := make([]byte, 1000)
	for i := 0; !hasEnded(); i++ {
		want, offset := bytes.Repeat([]byte{byte(i)}, len(got)), int64(i%pages*page)
		must(direct.WriteAt(want, offset))
		must(file.ReadAt(got, offset))
		if !bytes.Equal(got, want) {
			panic(fmt.Sprintf("%s has %d at %d, and not %d", path, got[0], offset, want[0]))
		}
	}
	mapper.Wait()
	check(errors.Join(unix.Munmap(mapping), file.Close(), direct.Close(), os.Remove(path)))
}

func changeNames(dir string, hasEnded func() bool) {
	for i := 0; !hasEnded(); i++ {
		check(os.Mkdir(dir, 0o755))
		file := must(os.OpenFile(dir+"/a", os.O_RDWR|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o644))
		text := fmt.Append(nil, i)
		must(file.Write(text))
		check(errors.Join(unix.Link(dir+"/a", dir+"/b"), unix.Rename(dir+"/a", dir+"/c"), unix.Unlink(dir+"/b"), unix.Unlink(dir+"/c")))
		check(unix.Rmdir(dir))
		must(file.Write(text))
		check(unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
		if got := must(io.ReadAll(io.NewSectionReader(file, 0, 100))); !bytes.Equal(got, bytes.Repeat(text, 2)) {
			panic(fmt.Sprintf("%s has %q in round %d", dir, got, i))
		}
		check(file.Close())
	}
}

func TestBusyProgramsNoticeNoHandOver(t *testing.T) {
	rounds := 8
	if os.Getenv("GPUFS_THOROUGH") != "" {
		rounds = 200
	}
	eachHandOver(t, func(t *testing.T, s *supervisor, handOver func()) {
		workload := exec.Command(os.Args[0])
		workload.Env, workload.Stderr = append(os.Environ(), workloadVariable+"="+s.Point), os.Stderr
		input := must(workload.StdinPipe())
		require.NoError(t, workload.Start())
		random := rand.New(rand.NewPCG(1, 2))
		for range rounds {
			for range 3 {
				time.Sleep(time.Duration(random.IntN(10)) * time.Millisecond)
				s.command("drain")
				s.command("resume")
			}
			time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
			handOver()
		}
		require.NoError(t, input.Close())
		result := make(chan error, 1)
		go func() { result <- workload.Wait() }()
		require.NoError(t, receive(t, result))
		s.await(daemonState{Inodes: 1})
	})
}

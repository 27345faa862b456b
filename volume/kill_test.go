package volume

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/kept"
	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// This test kills real processes, whose workers change one volume at once. Each worker repeats a fixed round of steps, and counts
// its finished steps in kept memory, as the kernel would know which requests were answered. So the next process knows exactly what
// each file must have.

const (
	killedStoreVariable = "GPUFS_TEST_KILLED_STORE"
	killedWorkers       = 4
)

// The steps of a round, in order.
const (
	createsDraft = iota
	writesDraft
	overwritesTail
	linksShared
	countsInShared
	publishesDraft
	unlinksShared
	stepsInRound
)

type killedWorker struct {
	t           *testing.T
	v           *Volume
	number      int
	dir, shared Ino
	done        *atomic.Uint64
}

// contents returns a round's file before and after its last bytes are overwritten.
func (w *killedWorker) contents(round uint64) (written, overwritten []byte) {
	size := []int{100, 70_000, 300_000, 1<<20 - 1}[(round+uint64(w.number))%4]
	written = sample.Kinds[round%2].Make(round*killedWorkers+uint64(w.number), size)
	overwritten = bytes.Clone(written)
	copy(overwritten[size-50:], bytes.Repeat([]byte{byte(round)}, 50))
	return written, overwritten
}

func (w *killedWorker) request() *request {
	return newRequest(2 * (1 + w.done.Load()*killedWorkers + uint64(w.number)))
}

func (w *killedWorker) withFile(dir Ino, name string, use func(*File) error) error {
	attr, err := w.v.Lookup(dir, name)
	if err != nil {
		return err
	}
	defer w.v.Forget(attr.Ino, 1)
	file, err := w.v.OpenFile(attr.Ino)
	if err != nil {
		return err
	}
	defer file.Close()
	return use(file)
}

func (w *killedWorker) step() {
	req, round := w.request(), w.done.Load()/stepsInRound
	v := w.v.WithContext(req)
	write := func(dir Ino, name string, data []byte, at int) error {
		return w.withFile(dir, name, func(f *File) error { return f.WithContext(req).WriteAt(data, int64(at)) })
	}
	var attr Attr
	var err error
	switch w.done.Load() % stepsInRound {
	case createsDraft:
		attr, err = v.Create(w.dir, "draft", NewFile{Mode: syscall.S_IFREG | 0o600})
	case writesDraft:
		data, _ := w.contents(round)
		err = write(w.dir, "draft", data, 0)
	case overwritesTail:
		_, data := w.contents(round)
		err = write(w.dir, "draft", data[len(data)-50:], len(data)-50)
	case linksShared:
		attr, err = v.Link(w.shared, w.dir, "link")
	case countsInShared:
		err = write(Root, "shared", binary.LittleEndian.AppendUint64(nil, round+1), 8*w.number)
	case publishesDraft:
		err = v.Rename(w.dir, "draft", w.dir, fmt.Sprint("file", round%8), RenameOptions{})
	case unlinksShared:
		err = v.Remove(w.dir, "link", false)
	}
	require.NoError(w.t, err)
	if attr.Ino != 0 {
		w.v.Forget(attr.Ino, 1)
	}
	w.done.Add(1)
	req.Answered()
	if round%16 == 0 && w.number == 0 {
		require.NoError(w.t, w.v.Sync())
	}
}

// verify checks the worker's files, and reports whether it has a link to the shared one.
func (w *killedWorker) verify() (hasLink bool) {
	round, next := w.done.Load()/stepsInRound, w.done.Load()%stepsInRound
	want := map[string][]byte{}
	published, counted := round, round
	if next > publishesDraft {
		published++
	}
	if next > countsInShared {
		counted++
	}
	for old := max(published, 8) - 8; old < published; old++ {
		_, want[fmt.Sprint("file", old%8)] = w.contents(old)
	}
	switch written, overwritten := w.contents(round); {
	case next == writesDraft:
		want["draft"] = nil
	case next == overwritesTail:
		want["draft"] = written
	case next > overwritesTail && next <= publishesDraft:
		want["draft"] = overwritten
	}
	got, err := readTree(w.v, w.dir)
	require.NoError(w.t, err)
	hasLink = next > linksShared
	require.Equal(w.t, hasLink, got.children["link"] != nil)
	delete(got.children, "link")
	require.Len(w.t, got.children, len(want))
	for name, data := range want {
		require.True(w.t, bytes.Equal(data, got.children[name].data), "%s has other bytes before step %d", name, next)
	}
	shared, err := readTree(w.v, w.shared)
	require.NoError(w.t, err)
	require.Equal(w.t, counted, binary.LittleEndian.Uint64(shared.data[8*w.number:]))
	return hasLink
}

func openKilledStore(t *testing.T, path string, k *kept.Memory) *Volume {
	folder, err := blockstore.OpenFolder(path, true)
	require.NoError(t, err)
	memory, err := NewMemory(2 * MinMemory)
	require.NoError(t, err)
	require.NoError(t, memory.private().Keep(k))
	v, err := Open(StoreIn(folder), Options{
		Engine: codec.CPU{}, Setting: codec.Setting{Codec: codec.LZ4, Level: codec.DefaultLevel}, Memory: memory, Log: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	require.NoError(t, v.private().ReplayFailure())
	t.Cleanup(func() {
		require.NoError(t, v.Close())
		require.NoError(t, folder.Close())
		memory.Free()
	})
	return v
}

// resumeWorkers makes the files that are missing, and checks all others.
func resumeWorkers(t *testing.T, v *Volume, k *kept.Memory) (workers []*killedWorker) {
	counters, err := k.Map(kept.Handles, 0, 8*killedWorkers)
	require.NoError(t, err)
	t.Cleanup(func() { kept.Unmap(counters) })
	find := func(name string, mode uint32) Ino {
		attr, err := v.Lookup(Root, name)
		if err != nil {
			attr, err = v.Create(Root, name, NewFile{Mode: mode})
		}
		require.NoError(t, err)
		return attr.Ino
	}
	shared, links := find("shared", syscall.S_IFREG), uint32(1)
	attr, err := v.SetAttr(shared, AttrChange{Size: new(int64(8 * killedWorkers))})
	require.NoError(t, err)
	for i := range killedWorkers {
		w := &killedWorker{t, v, i, find(fmt.Sprint(i), syscall.S_IFDIR), shared, (*atomic.Uint64)(unsafe.Pointer(&counters[8*i]))}
		req := w.request()
		if _, applied := k.Applied(&req.Request); applied {
			w.done.Add(1)
			req.Answered()
		}
		if w.verify() {
			links++
		}
		workers = append(workers, w)
	}
	require.Equal(t, links, attr.Links)
	return workers
}

func workUntilKilled(t *testing.T, path string) {
	files := map[kept.Name]*os.File{}
	for i, name := range kept.Names {
		files[name] = os.NewFile(uintptr(3+i), string(name))
	}
	k, err := kept.From(files)
	require.NoError(t, err)
	fmt.Println("opening")
	workers := resumeWorkers(t, openKilledStore(t, path, k), k)
	fmt.Println("working")
	go func() {
		// The test's process has gone if this returns.
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(1)
	}()
	var working sync.WaitGroup
	for _, w := range workers {
		working.Go(func() {
			defer os.Exit(1)
			for {
				w.step()
			}
		})
	}
	working.Wait()
}

func TestKilledProcessLosesNothingAcknowledged(t *testing.T) {
	if path := os.Getenv(killedStoreVariable); path != "" {
		workUntilKilled(t, path)
		return
	}
	k, err := kept.New()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, k.Close()) })
	path, random, kills := t.TempDir(), rand.New(rand.NewPCG(1, 2)), 16
	if thoroughTests {
		kills = 500
	}
	folder, err := blockstore.CreateFolder(path, codec.MaxBlockSize)
	require.NoError(t, err)
	require.NoError(t, folder.Close())
	for kill := range kills {
		child := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), killedStoreVariable+"="+path)
		for _, name := range kept.Names {
			child.ExtraFiles = append(child.ExtraFiles, k.File(name))
		}
		_, err := child.StdinPipe()
		require.NoError(t, err)
		pipe, err := child.StdoutPipe()
		require.NoError(t, err)
		child.Stderr = child.Stdout
		require.NoError(t, child.Start())

		awaited, longest := "working", 100*time.Millisecond
		if kill%4 == 3 {
			awaited, longest = "opening", 10*time.Millisecond
		}
		var output bytes.Buffer
		for lines := bufio.NewScanner(pipe); lines.Scan(); {
			fmt.Fprintln(&output, lines.Text())
			if lines.Text() == awaited {
				time.AfterFunc(time.Duration(random.Int64N(int64(longest))), func() { _ = child.Process.Kill() })
			}
		}
		require.ErrorContains(t, child.Wait(), "killed", output.String())
		require.NotContains(t, output.String(), "Error")
	}
	v := openKilledStore(t, path, k)
	require.NotZero(t, resumeWorkers(t, v, k)[1].done.Load())
	report, err := v.Check(noProgress)
	require.NoError(t, err)
	require.True(t, report.Clean(), "%+v", report)
}

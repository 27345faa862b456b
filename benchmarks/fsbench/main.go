// Command fsbench runs the same workloads on gpufs, btrfs, ZFS, gocryptfs, the underlying ("bare") filesystem and two
// go-fuse filesystems. Its flags and output call a workload a "work", and a filesystem a "peer".
//
// It needs root, because it mounts filesystems and drops the kernel's caches. Every timed write ends with fsync, and
// every timed read follows a fresh mount. Each output line is one measurement: the median of its rounds, each
// round's value, and gpufs's median divided by this one.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"
)

var (
	gpufsPath     = flag.String("gpufs", "bin/gpufs", "the binary to measure")
	baselinePath  = flag.String("baseline", "", "another gpufs binary, to run every work on as the peer \"baseline\"")
	gocryptfsPath = flag.String("gocryptfs", "gocryptfs", "the binary of the peer \"gocryptfs\"")
	memoryDir     = flag.String("tmpfs", "/dev/shm", "a folder on tmpfs")
	diskDir       = flag.String("disk", "/var/tmp", "a folder on a real disk")
	tree          = flag.String("tree", "/usr", "a tree with 50,000 small files; for the torch works, a Python environment")
	script        = flag.String("torch", "scripts/bench-torch", "the script for the torch works")
	onlyWorks     = flag.String("works", "stream|small|disk|random|fsync|mapping|loaders", "run the works that match; there are also pread, pretrained, torch, training, files and data")
	onlyPeers     = flag.String("peers", "", "run on the filesystems that match")
	rounds        = flag.Int("rounds", 3, "how often each work is run")
	totalMiB      = flag.Int("size", 8192, "MiB that the many jobs write together; a single job writes a quarter of it")
	manyJobs      = flag.Int("jobs", 16, "the number of the many jobs")
	fileCount     = flag.Int("files", 0, "the number of files in the small and loaders works (default 50,000 and 40,000)")
	fsyncCount    = flag.Int("fsyncs", 1000, "the number of appends, and of overwrites, in the fsync work")
	mappedMiB     = flag.Int("mapped", 64, "MiB of each file in the mapping work")
	weightsMiB    = flag.Int("weights", 4096, "MiB of weights in the pread, pretrained and torch works")
	bf16Path      = flag.String("bf16", "", "the bf16 corpus, for the pread and training works (default the file bf16 beside CORPUS)")
	trainingTime  = flag.Duration("train", 4*time.Second, "the length of each run in the training work")
	verbose       = flag.Bool("v", false, "show each value as it is measured")
	scale         = flag.Float64("scale", 1, "a factor for the numbers of files, and of bytes in the data work")
)

// workload is one experiment. It runs in a new folder under base, and reports each measurement once per round.
type workload struct {
	name  string
	base  *string
	peers []string
	run   func(b *bench)
	// once limits the workload to one round, because it is slow or does its own repeats.
	once bool
}

// roundCount returns how often the workload runs. A comparison of two builds needs two rounds, so that each build goes
// first in one of them.
func (w workload) roundCount() int {
	switch {
	case !w.once:
		return *rounds
	case *baselinePath != "":
		return min(*rounds, 2)
	}
	return 1
}

var workloads = []workload{
	{name: "stream", base: memoryDir, run: (*bench).stream, peers: []string{
		gpufs, encrypted, gpufsDirect, gpufsCPU, encryptedCPU, gocryptfs, btrfs, zfs, bare, null, nullDirect,
	}},
	{name: "small", base: memoryDir, run: (*bench).smallFiles, peers: []string{
		gpufs, withQuotas, encrypted, gpufsCPU, gocryptfs, btrfs, zfs, bare, loopback,
	}},
	{name: "disk", base: diskDir, run: (*bench).disk, peers: []string{gpufs, encrypted, encryptedCPU, gocryptfs, bare}},
	{name: "random", base: diskDir, run: (*bench).incompressible, peers: []string{gpufs, bare}},
	{name: "fsync", base: diskDir, run: (*bench).fsync, peers: []string{gpufs, encrypted, bare}},
	{name: "mapping", base: diskDir, run: (*bench).mapping, peers: []string{gpufs, bare}},
	{name: "loaders", base: diskDir, run: (*bench).loaders, peers: []string{gpufs, bare}},
	{name: "pread", base: diskDir, run: (*bench).pread, peers: []string{gpufs, bare}},
	{name: "pretrained", base: diskDir, run: (*bench).pretrained, peers: []string{gpufs, bare}},
	{name: "torch", base: diskDir, run: (*bench).torch, peers: []string{gpufs, btrfs, bare}, once: true},
	{name: "training", base: memoryDir, run: (*bench).training, peers: []string{gpufs}},
	{name: "files", base: diskDir, run: (*bench).manyFiles, peers: []string{gpufs}, once: true},
	{name: "data", base: diskDir, run: (*bench).largeVolume, peers: []string{gpufs}, once: true},
}

// failure is the value that must panics with. Panicking lets a workload read as a list of steps.
type failure struct{ error }

func must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func check[T any](value T, err error) T {
	must(err)
	return value
}

// attempt runs steps, and returns the error if must ended them.
func attempt(steps func()) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			f, ours := cause.(failure)
			if !ours {
				panic(cause)
			}
			err = f.error
		}
	}()
	steps()
	return nil
}

func main() {
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: fsbench [flags] CORPUS")
		flag.PrintDefaults()
	}
	steps := run
	flag.Parse()
	switch {
	case flag.NArg() == 4 && flag.Arg(0) == serveCommand:
		steps = func() { serve(flag.Arg(1), flag.Arg(2), flag.Arg(3)) }
	case flag.NArg() != 1:
		flag.Usage()
		os.Exit(2)
	}
	if err := attempt(steps); err != nil {
		fmt.Fprintln(os.Stderr, "fsbench:", err)
		os.Exit(1)
	}
}

func run() {
	wantedWorks, wantedPeers := check(regexp.Compile(*onlyWorks)), check(regexp.Compile(*onlyPeers))
	shared := &inputs{scripts: map[string]*python{}, corpus: readCorpus(flag.Arg(0)), scratch: check(os.MkdirTemp(*memoryDir, "fsbench"))}
	defer func() {
		must(os.RemoveAll(shared.scratch))
		for _, p := range shared.scripts {
			must(p.stop())
		}
	}()

	var failed []string
	for _, w := range workloads {
		if !wantedWorks.MatchString(w.name) {
			continue
		}
		// The filesystems take turns within each round, so that changes in the machine's load affect all alike.
		var results table
		peers := slices.Clone(w.peers)
		if *baselinePath != "" {
			peers = slices.Insert(peers, 1, baseline)
		}
		peers = slices.DeleteFunc(peers, func(name string) bool { return !wantedPeers.MatchString(name) })
		for range w.roundCount() {
			peers = slices.DeleteFunc(peers, func(name string) bool {
				err := attempt(func() {
					b := &bench{inputs: shared, filesystem: newFilesystem(name, *w.base), results: &results}
					defer b.destroy()
					b.mount()
					w.run(b)
				})
				if err != nil {
					fmt.Fprintf(os.Stderr, "fsbench: leaving out %s on %s: %v\n", w.name, name, err)
					if gpufsOptions[name] != "" {
						failed = append(failed, w.name+" on "+name)
					}
				}
				return err != nil
			})
			// A run can leave the machine slower for the next one, so no filesystem always goes first.
			slices.Reverse(peers)
		}
		results.print(w.name)
	}
	if failed != nil {
		must(fmt.Errorf("these failed: %s", strings.Join(failed, ", ")))
	}
}

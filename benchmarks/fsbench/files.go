package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// archive returns the path of a tar file that holds the first files of up to 64 KiB in -tree. It creates it on first
// use.
func (in *inputs) archive() string {
	path, wanted := filepath.Join(in.scratch, "small.tar"), filesOr(50000)
	if exists(path) {
		return path
	}
	var names []string
	must(filepath.WalkDir(*tree, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		} else if check(entry.Info()).Size() <= 64<<10 {
			names = append(names, check(filepath.Rel(*tree, path)))
		}
		if len(names) == wanted {
			return filepath.SkipAll
		}
		return nil
	}))
	if len(names) < wanted {
		must(fmt.Errorf("%s has only %d small files; name another with -tree", *tree, len(names)))
	}
	must(os.WriteFile(path+".list", []byte(strings.Join(names, "\x00")), 0o600))
	command("tar", "-C", *tree, "-cf", path, "--hard-dereference", "--null", "-T", path+".list")
	return path
}

// verifyArchive compares the files under top with those in the archive.
func verifyArchive(archive, top string) {
	contents := check(os.ReadFile(archive))
	inParallel(*manyJobs, func(job int) {
		reader := tar.NewReader(bytes.NewReader(contents))
		for n := 0; ; n++ {
			header, err := reader.Next()
			if errors.Is(err, io.EOF) {
				return
			}
			must(err)
			if n%*manyJobs == job {
				verifyFile(filepath.Join(top, header.Name), check(io.ReadAll(reader)))
			}
		}
	})
}

func (b *bench) smallFiles() {
	archive, top := b.archive(), b.path("top")
	must(os.Mkdir(top, 0o755))
	if b.name == withQuotas {
		b.setQuotas(top)
	}
	step := func(figure string, line ...string) {
		b.report(figure+", s", timed(func() {
			command(line[0], line[1:]...)
			b.flush()
		}).Seconds())
	}
	step("untar", "tar", "-C", top, "-xf", archive)
	if used := b.used(); used > 0 {
		b.report("space, MB", float64(used)/1e6)
	}
	b.dropCaches()
	step("walk", "find", top, "-size", "+1G")
	step("read all", "grep", "-rc", "", top)
	verifyArchive(archive, top)
	step("delete", "rm", "-r", top)
}

// daemonMemory returns the daemon's anonymous memory in MiB. That excludes the mapped index file, which is page cache.
func (b *bench) daemonMemory() float64 {
	status := check(os.ReadFile(fmt.Sprintf("/proc/%d/status", b.stats().PID)))
	return check(strconv.ParseFloat(string(regexp.MustCompile(`RssAnon:\s*(\d+)`).FindSubmatch(status)[1]), 64)) / 1024
}

func (b *bench) reportSize(at string) {
	b.report(at+"daemon's memory, MiB", b.daemonMemory())
	b.unmount()
	b.report(at+"mount, s", timed(b.mount).Seconds())
	// A mount reads the whole index, at the latest for its first change, so the index is in the page cache at both sizes.
	b.report(at+"first change, s", timed(func() {
		must(os.Chmod(b.mountpoint, 0o755))
		b.stats()
	}).Seconds())
}

// reportMean reports the mean time of one call of operation, including the commit after the last call. It takes the
// best of three runs.
func (b *bench) reportMean(figure string, count int, operation func(n int)) {
	best := time.Hour
	for run := range 3 {
		best = min(best, timed(func() {
			for n := range count {
				operation(run*count + n)
			}
			b.flush()
		}))
	}
	b.report(figure+", µs", best.Seconds()/float64(count)*1e6)
}

// manyFiles times operations on randomly chosen files that neither the kernel nor the daemon has cached.
func (b *bench) manyFiles() {
	const perDirectory, tries = 1000, 5000
	name := func(n int) string { return b.path(fmt.Sprint(n/perDirectory, "/file-", n%perDirectory)) }
	made := 0
	for _, directories := range []int{int(500 * *scale), int(5000 * *scale)} {
		first, at := made, fmt.Sprintf("%d files: ", directories*perDirectory)
		took := timed(func() {
			inParallel(*manyJobs, func(job int) {
				for dir := first + job; dir < directories; dir += *manyJobs {
					must(os.Mkdir(filepath.Dir(name(dir*perDirectory)), 0o755))
					for n := range perDirectory {
						must(syscall.Mknod(name(dir*perDirectory+n), syscall.S_IFREG|0o644, 0))
					}
				}
			})
			b.flush()
		})
		made = directories
		b.report(at+"filling, µs", took.Seconds()/float64((made-first)*perDirectory)*1e6)
		b.reportSize(at)

		// Once the kernel has cached the directories, each operation sends the same requests at both volume sizes.
		command("find", b.mountpoint, "-maxdepth", "1", "-size", "+1G")
		order := rand.New(rand.NewPCG(1, uint64(made))).Perm(made * perDirectory)
		b.reportMean(at+"stat", tries, func(n int) { check(os.Lstat(name(order[n]))) })
		b.reportMean(at+"create", tries, func(n int) { must(os.WriteFile(name(order[n])+"-new", b.corpus[n:][:100], 0o644)) })
		b.reportMean(at+"delete", tries, func(n int) { must(os.Remove(name(order[n]) + "-new")) })
	}
}

// largeVolume times random reads and writes at two volume sizes. To keep the store small, each block holds a few bytes
// of the corpus and then zeros.
func (b *bench) largeVolume() {
	data := make([]byte, 16*ioSize)
	for at := 0; at < len(data); at += 64 << 10 {
		copy(data[at:], b.corpus[at:][:200])
	}
	files := 0
	for _, gibibytes := range []float64{100 * *scale, 1024 * *scale} {
		at, size := fmt.Sprintf("%.0f GiB: ", gibibytes), 256*ioSize
		s := streams{bench: b, data: data, jobs: *manyJobs, size: size}
		first := files
		took := timed(func() {
			for ; float64(files*size) < gibibytes*(1<<30); files += s.jobs {
				s.first = files
				inParallel(s.jobs, s.write)
			}
		})
		b.report(at+"filling, GB/s", float64((files-first)*size)/1e9/took.Seconds())
		st := b.stats()
		b.report(at+"index and log, % of the data", 100*float64(st.Disk-st.Reserve-st.Stored)/float64(files*size))
		b.reportSize(at)

		command("find", b.mountpoint, "-size", "+1G")
		r, buffer := rand.New(rand.NewPCG(1, 1)), make([]byte, page)
		anywhere := func(flags int, use func(*os.File, int64)) func(int) {
			return func(int) {
				s.first = 0
				s.use(r.IntN(files), flags, func(file *os.File) { use(file, int64(r.IntN(size/page)*page)) })
			}
		}
		b.reportMean(at+"4 KiB read", 3000, anywhere(os.O_RDONLY, func(file *os.File, at int64) { check(file.ReadAt(buffer, at)) }))
		b.reportMean(at+"4 KiB write", 3000, anywhere(os.O_WRONLY, func(file *os.File, at int64) { check(file.WriteAt(b.corpus[:page], at)) }))
	}
}

// filesOr returns the number of files that the flags ask for, given a work's usual number.
func filesOr(usual float64) int {
	if *fileCount > 0 {
		return *fileCount
	}
	return int(usual * *scale)
}

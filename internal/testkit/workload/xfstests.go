package workload

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// fsx runs the program of that name from xfstests, which checks its own reads.
type fsx struct {
	Config
	random *rand.Rand
}

func (f *fsx) step() error {
	// The variants use the page cache, invalidate it after each call, and bypass it. -c would drop the caches of the whole machine.
	variants := []string{"", "-f", "-Z -R -W -r 4096 -w 4096 -t 4096"}
	arguments := fmt.Sprintf("-q -N 200 -l 1000000 -o 200000 -S %d %s", 1+f.random.Int32N(1<<30), variants[f.random.IntN(len(variants))])
	command := exec.Command(f.Program, append(strings.Fields(arguments), "-P", f.Reference, filepath.Join(f.Dir, "file"))...)
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w\n%s", command, err, output)
	}
	return nil
}

func (*fsx) verify() error { return nil }

// fsstress runs the program of that name from xfstests, which itself ignores all errors. So it runs twice with the same
// seed, and the results of its calls and its trees are compared. The reference must therefore be a gpufs mount too.
type fsstress struct {
	Config
	random *rand.Rand
}

func (f *fsstress) step() error {
	seed := 1 + f.random.Int32N(1<<30)
	got, gotErr := f.run(f.Dir, seed)
	want, wantErr := f.run(f.Reference, seed)
	if err := errors.Join(gotErr, wantErr); err != nil {
		return err
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			return fmt.Errorf("with seed %d, fsstress printed %q, but should print %q", seed, got[i], want[i])
		}
	}
	if len(got) != len(want) {
		return fmt.Errorf("with seed %d, fsstress printed %d lines, but should print %d", seed, len(got), len(want))
	}
	return f.verify()
}

// blockCount matches the end of fsstress's description of a file. st_blocks depends on what has been committed.
var blockCount = regexp.MustCompile(` \d+( \d+\])`)

// run returns the sorted lines in which fsstress reports its calls.
func (f *fsstress) run(dir string, seed int32) ([]string, error) {
	tree := filepath.Join(dir, "tree")
	if err := os.RemoveAll(tree); err != nil {
		return nil, err
	}
	// sync would flush all of the machine's filesystems. bulkstat exists only on XFS, and getattr can print an unset variable.
	arguments := fmt.Sprint("-v -V -p 2 -n 150 -f sync=0 -f bulkstat=0 -f bulkstat1=0 -f getattr=0 -s ", seed)
	command := exec.Command(f.Program, append(strings.Fields(arguments), "-d", tree)...)
	output, err := command.CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%v: %w\n%s", command, err, output)
	}
	return slices.Sorted(strings.Lines(blockCount.ReplaceAllString(string(output), "$1"))), nil
}

func (f *fsstress) verify() error {
	return compareTrees(f.Dir, f.Reference, func(_, _ string) error { return nil })
}

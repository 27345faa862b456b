package workload

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

const (
	slots        = 8
	maxFileSize  = 1 << 20
	callsPerStep = 100
	closed       = -1
)

// model makes the same random calls in the filesystem under test and in a plain directory, and compares every result.
// It also checks that a file keeps its inode number, that no number is used twice, and that times change only with the file.
type model struct {
	Config
	random        *rand.Rand
	tested, plain side
	// noise is the source of all data that is written.
	noise []byte
	// inodes is keyed by the inode number in the plain directory. usedNumbers has those of the tested filesystem.
	inodes      map[uint64]*inode
	usedNumbers map[uint64]bool
	// changed has the places that the last call may have changed.
	changed []place
	// history has the latest calls, for the report of a failure.
	history []string
}

// side has the descriptors in one of the two filesystems.
type side struct {
	root int
	// workDir is the process's real working directory on the tested side, and a descriptor on the other.
	workDir  int
	files    [slots]int
	mappings [slots][]byte
}

// inode is what the model has seen of a file in the tested filesystem.
type inode struct {
	number uint64
	// times has the modification and change times, or is empty if they may have changed since they were seen.
	times string
	// wasMapped is set once the file has been mapped. The writeback of a page may then change its times at any moment.
	wasMapped bool
}

func newModel(config Config, random *rand.Rand) (*model, error) {
	m := &model{Config: config, random: random, inodes: map[uint64]*inode{}, usedNumbers: map[uint64]bool{}}
	for _, kind := range []sample.Kind{sample.Text, sample.Random, sample.BFloat16} {
		m.noise = append(m.noise, kind.Make(config.Seed, maxFileSize)...)
	}
	m.noise = append(m.noise, make([]byte, maxFileSize/2)...)
	for slot := range slots {
		m.tested.files[slot], m.plain.files[slot] = closed, closed
	}
	var errs [4]error
	m.tested.root, errs[0] = unix.Open(config.Dir, unix.O_DIRECTORY, 0)
	m.plain.root, errs[1] = unix.Open(config.Reference, unix.O_DIRECTORY, 0)
	m.tested.workDir, errs[2] = unix.AT_FDCWD, unix.Chdir(config.Dir)
	m.plain.workDir, errs[3] = unix.Open(config.Reference, unix.O_DIRECTORY, 0)
	return m, errors.Join(errs[:]...)
}

func (m *model) step() error {
	for range callsPerStep {
		if err := m.randomCall(); err != nil {
			return m.withHistory(err)
		}
		if err := m.lookAtChanges(); err != nil {
			return m.withHistory(err)
		}
	}
	if m.random.IntN(4) == 0 {
		return m.verify()
	}
	return nil
}

func (m *model) withHistory(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w\nthe latest calls were:\n%s", err, strings.Join(m.history, "\n"))
}

// both makes a call on each side, and compares the errors. It reports whether the call succeeded.
func (m *model) both(description string, call func(*side) error) (succeeded bool, mismatch error) {
	got, want := call(&m.tested), call(&m.plain)
	m.history = append(m.history[max(len(m.history)-60, 0):], fmt.Sprintf("%s: %v", description, got))
	if !errors.Is(got, want) {
		return false, fmt.Errorf("%s returned %v, but should return %v", description, got, want) //nolint:errorlint // either may be nil
	}
	return got == nil, nil
}

// query is like both for a call that returns bytes, and compares those too.
func (m *model) query(description string, call func(*side) ([]byte, error)) error {
	var results [][]byte
	_, err := m.both(description, func(s *side) error {
		result, err := call(s)
		results = append(results, result)
		return err
	})
	if err != nil {
		return err
	}
	if err := compareBytes(results[0], results[1]); err != nil {
		return fmt.Errorf("%s: %w", description, err)
	}
	return nil
}

// change is like both for a call that may change the files at some places.
func (m *model) change(description string, call func(*side) error, places ...place) (succeeded bool, mismatch error) {
	for _, p := range places {
		if known := m.inodeAt(p); known != nil {
			known.times = ""
		}
	}
	m.changed = append(m.changed, places...)
	return m.both(description, call)
}

// lookAtChanges often looks at the files that the last call has changed. Their new times are then known while the change
// is still uncommitted.
func (m *model) lookAtChanges() (err error) {
	for _, p := range m.changed {
		if err == nil && m.random.IntN(2) == 0 {
			err = m.look(p)
		}
	}
	m.changed = nil
	return err
}

// inodeAt returns what is known of the file at a place, or nil if there is no file.
func (m *model) inodeAt(p place) *inode {
	stat, err := freshStat(p.in(&m.plain), p.name)
	if err != nil {
		return nil
	}
	if m.inodes[stat.Ino] == nil {
		m.inodes[stat.Ino] = &inode{}
	}
	return m.inodes[stat.Ino]
}

// created notes that the file at a place is new. The plain directory may have given it the number of a deleted file.
func (m *model) created(p place) { *m.inodeAt(p) = inode{} }

// look compares the attributes of the file at a place.
func (m *model) look(p place) error {
	var stats []unix.Statx_t
	exists, err := m.both(fmt.Sprint("stat ", p), func(s *side) error {
		stat, err := freshStat(p.in(s), p.name)
		stats = append(stats, stat)
		return err
	})
	if !exists {
		return err
	}
	if got, want := describeStat(stats[0]), describeStat(stats[1]); got != want {
		return fmt.Errorf("%v has %s, but should have %s", p, got, want)
	}
	return m.checkStable(p.String(), stats[0], m.inodeAt(p))
}

func (m *model) checkStable(name string, stat unix.Statx_t, known *inode) error {
	if known.number == 0 {
		if m.usedNumbers[stat.Ino] {
			return fmt.Errorf("%s has the inode number %d, which another file has had", name, stat.Ino)
		}
		known.number, m.usedNumbers[stat.Ino] = stat.Ino, true
	}
	if known.number != stat.Ino {
		return fmt.Errorf("the inode number of %s has changed from %d to %d", name, known.number, stat.Ino)
	}
	times := fmt.Sprintf("mtime %d.%09d, ctime %d.%09d", stat.Mtime.Sec, stat.Mtime.Nsec, stat.Ctime.Sec, stat.Ctime.Nsec)
	if known.times != "" && known.times != times && !known.wasMapped {
		return fmt.Errorf("the times of %s, inode %d, have changed from %s to %s", name, stat.Ino, known.times, times)
	}
	known.times = times
	return nil
}

func (m *model) verify() error {
	err := compareTrees(m.Dir, m.Reference, func(path, referencePath string) error {
		stat, err := freshStat(unix.AT_FDCWD, path)
		if err != nil {
			return fmt.Errorf("stat %s: %w", path, err)
		}
		// An absolute path needs no directory.
		return m.checkStable(path, stat, m.inodeAt(place{name: referencePath}))
	})
	for slot := range slots {
		if err == nil && m.plain.files[slot] != closed {
			err = errors.Join(m.look(openFile(slot)), compareFiles(descriptorPath(m.tested.files[slot]), descriptorPath(m.plain.files[slot])))
		}
	}
	return m.withHistory(err)
}

// Close lets go of the tested filesystem.
func (m *model) Close() error {
	err := errors.Join(unix.Chdir("/"), unix.Close(m.tested.root))
	for slot := range slots {
		err = errors.Join(err, m.closeSlot(slot))
	}
	return err
}

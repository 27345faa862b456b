package tests

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

// version returns the content of a writer's file after its nth write. The content starts with n.
func version(writer, n int) []byte {
	return append(fmt.Appendf(nil, "%d\n", n), sample.Kinds[n%2].Make(uint64(writer+n), n*7919%(5*blockSize))...)
}

func TestKillsLoseNothingAcknowledged(t *testing.T) {
	m, r := mounted(t, "memory=32M"), rand.New(rand.NewPCG(1, 1))
	const record = 5000
	line := func(n int) []byte { return sample.Text.Make(uint64(n), record) }
	// Writers 0 and 1 replace a file by renaming, 0 with fsync and 1 without.
	var acknowledged [2]int
	logged := 0
	for writer := range acknowledged {
		require.NoError(t, writeDurably(m.path(fmt.Sprint(writer)), version(writer, 0)))
	}
	require.NoError(t, writeDurably(m.path("log"), nil))

	// On a busy machine, a round can end before each writer has had a turn.
	for round := 0; round < rounds(12, 200) || round < 100 && min(logged, acknowledged[0], acknowledged[1]) == 0; round++ {
		pid, root := m.stats().PID, m.open(".", os.O_RDONLY)
		var writers sync.WaitGroup
		for writer := range acknowledged {
			writers.Go(func() {
				name := m.path(fmt.Sprint(writer))
				for n := acknowledged[writer] + 1; ; n++ {
					if os.WriteFile(name+".new", version(writer, n), 0o644) != nil || os.Rename(name+".new", name) != nil ||
						writer == 0 && root.Sync() != nil {
						return
					}
					if writer == 0 {
						acknowledged[writer] = n
					}
				}
			})
		}
		log := m.open("log", os.O_WRONLY|[]int{syscall.O_SYNC, syscall.O_DSYNC}[round%2])
		writers.Go(func() {
			for ; ; logged++ {
				if _, err := log.WriteAt(line(logged), int64(logged*record)); err != nil {
					return
				}
			}
		})
		writers.Go(func() {
			for bulk := sample.Text.Make(1, 6<<20); os.WriteFile(m.path("bulk"), bulk, 0o644) == nil; {
				// It fails once the daemon is dead.
				_ = exec.Command(binary, "compact", m.point).Run()
			}
		})

		time.Sleep(time.Duration(r.IntN(400)) * time.Millisecond)
		m.signal(pid, syscall.SIGKILL)
		writers.Wait()
		_ = errors.Join(log.Close(), root.Close()) // the mount is dead
		if round%2 == 0 {
			m.forgetLocalState()
		}
		m.options[len(m.options)-1] = "memory=32M," + ioModes[round%len(ioModes)]
		require.Contains(t, m.tryMount().stderr, "cleared the mount that a dead daemon left")

		for writer := range acknowledged {
			got, err := os.ReadFile(m.path(fmt.Sprint(writer)))
			require.NoError(t, err)
			var n int
			_, err = fmt.Sscanln(string(got[:bytes.IndexByte(got, '\n')+1]), &n)
			require.NoError(t, err)
			require.GreaterOrEqual(t, n, acknowledged[writer])
			require.True(t, bytes.Equal(version(writer, n), got), "version %d of file %d is not whole", n, writer)
			acknowledged[writer] = n
		}
		got, err := os.ReadFile(m.path("log"))
		require.NoError(t, err)
		require.GreaterOrEqual(t, len(got), logged*record)
		for n := max(logged-200, 0); n < logged; n++ {
			require.True(t, bytes.Equal(line(n), got[n*record:][:record]), "record %d", n)
		}
		gpufs(t, "fsck", m.point).ok(t)
	}
	require.Positive(t, min(logged, acknowledged[0], acknowledged[1]))
}

func TestSyncWritesSurviveAKill(t *testing.T) {
	inEachIOMode(t, func(t *testing.T, m *mount) {
		for _, flags := range []int{os.O_WRONLY | syscall.O_SYNC, os.O_RDWR | syscall.O_DSYNC, os.O_RDWR | syscall.O_SYNC | syscall.O_DIRECT, os.O_WRONLY, os.O_RDWR} {
			if flags&syscall.O_DSYNC == 0 && !slices.Contains(m.options, "sync") {
				m.options = append(m.options, "sync")
				m.remount()
			}
			pid, name, data := m.stats().PID, fmt.Sprint(flags), sample.Text.Make(1, 8192)
			file := m.open(name, flags|os.O_CREATE)
			_, err := file.Write(data)
			require.NoError(t, err)
			m.signal(pid, syscall.SIGKILL)
			_ = file.Close() // the mount is dead
			m.mount()
			m.requireHas(name, data)
		}
	})
}

func TestChangesAreCommittedWithoutFsync(t *testing.T) {
	m := mounted(t)
	pid := m.stats().PID
	before := m.commits()
	m.write("file", []byte("never synced"))
	eventually(t, func() bool { return m.commits() > before })
	m.signal(pid, syscall.SIGKILL)
	require.Contains(t, gpufs(t, "unmount", m.point).stderr, "was dead")
	m.mount()
	m.requireHas("file", []byte("never synced"))
}

func TestPlainUmountAndSignalsFlushEverything(t *testing.T) {
	m, data := mounted(t), sample.Text.Make(1, rounds(64, 256)<<20)
	m.write("before umount", data)
	execute(t, exec.Command("fusermount3", "-u", m.point)).ok(t)
	m.mount()
	m.requireHas("before umount", data)

	for _, busy := range []bool{false, true} {
		pid, name := m.stats().PID, fmt.Sprint("before SIGTERM ", busy)
		file := m.open(name, os.O_RDWR|os.O_CREATE)
		_, err := file.Write(data[:5<<20])
		require.NoError(t, err)
		if !busy {
			require.NoError(t, file.Close())
		}
		m.signal(pid, syscall.SIGTERM)
		require.Empty(t, m.shell(`ls -A`), "it is unmounted")
		m.mount()
		m.requireHas(name, data[:5<<20])
	}
}

func TestOpenDeletedFileIsReclaimedAfterACrash(t *testing.T) {
	m := mounted(t)
	file := m.open("file", os.O_RDWR|os.O_CREATE)
	_, err := file.Write(sample.Random.Make(1, 1<<20))
	require.NoError(t, errors.Join(err, os.Remove(m.path("file"))))
	s := m.stats()
	require.EqualValues(t, 1<<20, s.Stored)
	m.signal(s.PID, syscall.SIGKILL)
	m.mount()
	require.Zero(t, m.stats().Stored)
}

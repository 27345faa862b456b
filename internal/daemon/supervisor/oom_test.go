package supervisor

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func machineWith(cgroups string) fstest.MapFS {
	return fstest.MapFS{
		"proc/self/cgroup":                          {Data: []byte(cgroups)},
		"proc/vmstat":                               {Data: []byte("pgfault 7\noom_kill 100\n")},
		"sys/fs/cgroup/a/memory.events":             {Data: []byte("oom 9\noom_kill 1\noom_group_kill 0\n")},
		"sys/fs/cgroup/a/b:c/memory.events":         {Data: []byte("oom_kill 2\n")},
		"sys/fs/cgroup/memory/memory.oom_control":   {Data: []byte("oom_kill_disable 0\nunder_oom 0\noom_kill 3\n")},
		"sys/fs/cgroup/memory/a/memory.oom_control": {Data: []byte("oom_kill_disable 0\nunder_oom 0\noom_kill 4\n")},
	}
}

func TestOOMKillsAreCountedInTheSmallestGroup(t *testing.T) {
	for cgroups, want := range map[string]uint64{
		"0::/a/b:c\n": 2, "0::/a/no-controller\n": 1, "4:memory:/docker/id\n0::/\n": 3, "5:cpu:/a\n4:blkio,memory:/a\n0::/\n": 4,
		"0::/\n": 100, "": 100,
	} {
		require.Equal(t, want, countOOMKills(machineWith(cgroups)), cgroups)
	}
	require.Zero(t, countOOMKills(fstest.MapFS{}))
}

func TestOnlyTheOOMKillersVictimsAreGivenUp(t *testing.T) {
	realRoot, machine := rootDirectory, fstest.MapFS{}
	rootDirectory = machine
	t.Cleanup(func() { rootDirectory = realRoot })
	var s supervisor
	killAfterASecond := func(oomKills int) (giveUp bool, fate string) {
		dead := &child{oomKillsAtStart: countOOMKills(machine), status: new(unix.WaitStatus(unix.SIGKILL))}
		machine["proc/vmstat"] = &fstest.MapFile{Data: fmt.Append(nil, "oom_kill ", oomKills)}
		s.bury(dead)
		return s.crashLoop.record(time.Second, dead.wasKilledOnPurpose()), dead.fate()
	}
	for oomKills := 1; oomKills <= maxFailures; oomKills++ {
		giveUp, fate := killAfterASecond(oomKills)
		require.Equal(t, oomKills == maxFailures, giveUp)
		require.Contains(t, fate, "memory ran out")
		for i := 0; i < 2*maxKills && !giveUp; i++ {
			giveUp, fate = killAfterASecond(oomKills)
			require.False(t, giveUp)
			require.Contains(t, fate, "SIGKILL")
		}
	}
}

func FuzzOOMCountFiles(f *testing.F) {
	f.Add("4:memory:/a\n0::/../../b\n")
	f.Fuzz(func(t *testing.T, cgroups string) {
		machine := machineWith(cgroups)
		for _, name := range oomCountFiles(machine) {
			require.True(t, name == "proc/vmstat" || strings.HasPrefix(name, "sys/fs/cgroup/"), name)
		}
	})
}

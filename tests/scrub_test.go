package tests

import (
	"encoding/json"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/testkit/sample"
)

type scrubOutput struct {
	Resumed bool
	Blocks  int
	Healed  int `json:"healed_blocks"`
	Damaged int `json:"damaged_blocks"`
	Files   []struct {
		Paths []string
	} `json:"damaged_files"`
}

func (m *mount) scrubOf(target string, wantStatus int) (result scrubOutput) {
	o := m.run("scrub", target, "--json")
	require.Equal(m.t, wantStatus, o.status, o.stderr)
	require.NoError(m.t, json.Unmarshal([]byte(o.stdout), &result))
	return result
}

// editFirstSegment changes the oldest segment behind the back of the daemon. If edit returns nil, it deletes the segment.
func (m *mount) editFirstSegment(edit func([]byte) []byte) {
	if strings.HasPrefix(m.store, "s3://") {
		name := slices.Min(slices.Collect(maps.Keys(objectsOf(m.t, m.store, "segments/"))))
		if content := edit(getObject(m.t, m.store, name)); content != nil {
			putObject(m.t, m.store, name, content)
		} else {
			deleteObject(m.t, m.store, name)
		}
		return
	}
	paths, err := filepath.Glob(filepath.Join(m.store, "segments", "*"))
	require.NoError(m.t, err)
	content, err := os.ReadFile(paths[0])
	require.NoError(m.t, err)
	if content = edit(content); content != nil {
		require.NoError(m.t, os.WriteFile(paths[0], content, 0o600))
	} else {
		require.NoError(m.t, os.Remove(paths[0]))
	}
}

func TestScrubNamesDamagedFilesUntilTheyAreDeleted(t *testing.T) {
	m := mounted(t, "metrics=0")
	m.write("bad\nname", sample.Random.Make(1, 5*blockSize))
	require.Contains(t, m.run("scrub", m.point).ok(t), "Read 5 blocks")
	m.unmount()
	m.editFirstSegment(func(content []byte) []byte {
		content[blockSize/2] ^= 1
		return content[:len(content)-1]
	})
	require.Equal(t, 2, m.scrubOf(m.store, 1).Damaged)

	m.mount()
	result := m.run("scrub", m.point)
	require.Equal(t, 1, result.status)
	require.Contains(t, result.stdout, `damaged: bad\nname: bytes 0-65535, `)
	require.Contains(t, result.stderr, "not healed: ")
	m.restart()
	require.Regexp(t, `DAMAGED +bad\\nname`, m.run("stats", m.point).ok(t))
	require.EqualValues(t, 2, m.metricsPage().get("scrub_damaged_blocks"))

	require.NoError(t, os.Remove(m.path("bad\nname")))
	require.Zero(t, m.scrubOf(m.point, 0).Damaged)
	require.Zero(t, m.metricsPage().get("scrub_damaged_blocks"))
}

// The daemon still has the file open, or has the object in its local cache. So only a scrub notices the loss.
func TestScrubBringsBackASegmentThatWasDeletedUnderAMount(t *testing.T) {
	m := mounted(t)
	data := sample.Random.Make(1, 5*blockSize)
	m.write("file", data)
	m.remount()
	m.requireHas("file", data)
	m.editFirstSegment(func([]byte) []byte { return nil })
	require.Equal(t, 5, m.scrubOf(m.point, 0).Healed)
	m.run("compact", m.point).ok(t)
	m.remount()
	m.requireHas("file", data)
	require.Zero(t, m.scrubOf(m.point, 0).Healed)
}

func TestScrubOptionScrubsOnceInEachInterval(t *testing.T) {
	m := mounted(t, "metrics=0")
	m.write("file", sample.Random.Make(1, 5*blockSize))
	m.run("stats", m.point).ok(t)
	m.restart("scrub=30d")
	eventually(t, func() bool { s := m.status().Scrub; return s.Last != nil && !s.Running })
	first := m.status().Scrub.Last
	require.EqualValues(t, 5, first.Blocks)
	require.EqualValues(t, first.Ended.Unix(), m.metricsPage().get("last_scrub_timestamp_seconds"))

	m.restart()
	require.Contains(t, m.run("stats", m.point).ok(t), "no damage; the next is due at")
	require.Equal(t, first, m.status().Scrub.Last)

	m.restart("scrub=1s")
	for range 2 {
		eventually(t, func() bool { return m.status().Scrub.Last.Ended.After(first.Ended) })
		first = m.status().Scrub.Last
	}
	for _, wrong := range []string{"scrub=30", "scrub=6m", "scrub=1ms", "scrub"} {
		require.Equal(t, 2, m.run("restart", m.point, "-o", wrong).status, wrong)
	}
}

func TestScrubCommandOutlivesARestartWhileTheBucketStalls(t *testing.T) {
	m, p := onBucket(t, newBucketStore(t))
	m.start()
	m.write("file", sample.Random.Make(1, 5*blockSize))
	stalled := make(chan struct{})
	var once sync.Once
	p.inject(only(http.MethodGet, "segments/", func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		answer := fault(func(w http.ResponseWriter, r *http.Request, server http.Handler) { server.ServeHTTP(w, r) })
		once.Do(func() {
			close(stalled)
			answer = stayMute
		})
		answer(w, r, server)
	}))
	command := m.command("scrub", m.point)
	var output strings.Builder
	command.Stdout = &output
	require.NoError(t, command.Start())
	<-stalled
	require.True(t, m.status().Scrub.Running)
	m.restart()
	require.NoError(t, command.Wait())
	require.Contains(t, output.String(), "Read 5 blocks")
}

func TestScrubRewritesALostKeyFile(t *testing.T) {
	needFolder(t)
	needPlain(t)
	m := mounted(t, encryptedOptions())
	m.write("file", sample.Random.Make(1, blockSize))
	require.NoError(t, os.Remove(filepath.Join(m.store, "keys")))
	require.Equal(t, 1, m.scrubOf(m.point, 0).Blocks)
	require.FileExists(t, filepath.Join(m.store, "keys"))
}

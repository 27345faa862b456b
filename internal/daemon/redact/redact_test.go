package redact

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpufs/gpufs/internal/text/errorlines"
)

const secret = "merger-plans"

func TestLogHasNamesOnlyWhileRedactionIsOff(t *testing.T) {
	var output bytes.Buffer
	isOn := false
	log := slog.New(NewHandler(slog.NewTextHandler(&output, nil), func() bool { return isOn }))
	lines := []func(){
		func() { log.Warn(fmt.Sprintf("there is no snapshot %q", secret)) },
		func() { log.Warn("failed", "error", fmt.Errorf(`store /a"b: record %q is malformed`, secret)) },
		func() { log.Warn("failed", "error", fmt.Sprintf("cut short: %q", secret)[:12+len(secret)]) },
		func() { log.Warn("lost", "file", secret) },
		func() { log.Warn("lost", "a_new_key", []string{secret}) },
		func() { log.Warn("lost", slog.Group("group", "file", secret)) },
		func() { log.WithGroup("group").Warn("lost", "file", secret) },
		func() { log.Error("bug", "panic", errors.New(secret)) },
	}
	for _, isOn = range []bool{false, true} {
		for i, write := range lines {
			output.Reset()
			write()
			require.Equal(t, !isOn, bytes.Contains(output.Bytes(), []byte(secret)), "line %d: %s", i, &output)
		}
	}
	output.Reset()
	log.With("file", secret).Error("failed", "error", fmt.Errorf("record %q is malformed", secret), "inode", 7, "after", time.Second)
	require.Contains(t, output.String(), `msg=failed file=[hidden] error="record [hidden] is malformed" inode=7 after=1s`)
}

func TestJoinedErrorsStayApart(t *testing.T) {
	err := Error(errors.Join(fmt.Errorf("%q is lost", secret), fmt.Errorf("so is %q", secret)))
	require.Equal(t, []string{"[hidden] is lost", "so is [hidden]"}, errorlines.Split(err))
	require.Same(t, os.ErrExist, Error(os.ErrExist))
	require.NoError(t, Error(nil))
}

func FuzzQuotedNamesAreHidden(f *testing.F) {
	f.Add("store /s: ", "a\"b\\\n", " is damaged")
	f.Add(`store /"s: `, `"`, `; "fsck"`)
	f.Fuzz(func(t *testing.T, before, name, after string) {
		require.Equal(t, Text(before+`""`+after), Text(fmt.Sprintf("%s%q%s", before, name, after)))
		require.NotPanics(t, func() { Trace(before + name + after) })
	})
}

//go:noinline
func crashWith(how string, word uint64, nowhere *uint64) {
	if how == "panic" {
		panic(secret)
	}
	*nowhere = word
}

// The traces come from real crashes, so that this test notices if a new release of Go changes their form.
func TestTraceOfACrashHasPlacesButNoValues(t *testing.T) {
	const variable, word = "GPUFS_TEST_CRASH", 0x5ec2e75ec2e7
	if how := os.Getenv(variable); how != "" {
		debug.SetTraceback("system")
		crashWith(how, word, nil)
	}
	for how, reason := range map[string]string{"panic": "panic: [hidden]", "fault": "signal SIGSEGV: segmentation violation"} {
		crash := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		crash.Env = append(os.Environ(), variable+"="+how)
		output, err := crash.CombinedOutput()
		require.Error(t, err)
		require.Equal(t, how == "panic", bytes.Contains(output, []byte(secret)))
		trace := Trace(string(output))
		require.Contains(t, trace, reason)
		require.Regexp(t, `goroutine \d+ \[running\]:`, trace)
		require.Regexp(t, `redact\.crashWith\(\.\.\.\)\n\t.*redact_test\.go:\d+\n`, trace)
		require.Contains(t, trace, "created by testing.(*T).Run\n")
		require.NotContains(t, trace, secret)
		require.NotContains(t, trace, "0x")
	}
}

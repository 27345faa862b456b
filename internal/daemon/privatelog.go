package daemon

import (
	"encoding/json"
	"fmt"
	"io"
	"log/syslog"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/daemon/redact"
	"github.com/gpufs/gpufs/internal/daemon/supervisor"
)

// The log of an encrypted mount is in clear, so package redact filters its lines. But the Go runtime writes a crash's stack
// traces straight to descriptor 2, and no code of the daemon runs afterwards. So that descriptor is then a file in memory,
// which the supervisor filters and copies to the log once the daemon has died.

// runtimeStderr is descriptor 2. This variable keeps the garbage collector from closing it after detachStderr.
var runtimeStderr = os.Stderr

// detachStderr gives os.Stderr a descriptor of its own, so that descriptor 2 can be redirected without it.
func detachStderr() error {
	fd, err := unix.FcntlInt(runtimeStderr.Fd(), unix.F_DUPFD_CLOEXEC, 3)
	if err != nil {
		return fmt.Errorf("cannot duplicate standard error: %w", err)
	}
	os.Stderr = os.NewFile(uintptr(fd), runtimeStderr.Name())
	return nil
}

// makeLogPrivate turns redaction on if the store is encrypted. The caller has not read any of its records yet.
func (d *daemon) makeLogPrivate() error {
	if d.store.Keys == nil || d.logSink.isPrivate.Swap(true) {
		return nil
	}
	sendCrashesTo(nil)
	traces := d.take(tracesFile)
	if traces == nil {
		fd, err := unix.MemfdCreate("gpufs-traces", unix.MFD_CLOEXEC)
		if err != nil {
			return fmt.Errorf("cannot create a file in memory for stack traces: %w", err)
		}
		traces = os.NewFile(uintptr(fd), tracesFile)
	}
	defer func() { _ = traces.Close() }() // Descriptor 2 and the supervisor have it.
	if err := d.link.Keep(supervisor.Files{tracesFile: traces}); err != nil {
		return err
	}
	return unix.Dup3(int(traces.Fd()), unix.Stderr, 0)
}

// forLog prepares an error for standard error or for the supervisor, since either may lead to a log.
func (d *daemon) forLog(err error) error {
	if d.logSink.isPrivate.Load() {
		return redact.Error(err)
	}
	return err
}

// logTraces runs in the supervisor. It moves what a dead daemon of an encrypted mount has left in memory to the daemon log.
func logTraces(state json.RawMessage, files supervisor.Files) {
	file := files[tracesFile]
	if file == nil {
		return
	}
	// The mount must go on whether or not the traces can be logged, so all errors are ignored.
	output, _ := io.ReadAll(io.NewSectionReader(file, 0, 4*maxLogFileBytes))
	_ = file.Truncate(0)
	_, _ = file.Seek(0, io.SeekStart)
	trace := redact.Trace(string(output))
	if trace == "" {
		return
	}
	var last inheritance
	_ = json.Unmarshal(state, &last)
	_, _ = fmt.Fprintln(os.Stderr, trace)
	if log := files[logFile]; log != nil {
		_, _ = fmt.Fprintln(log, trace)
	} else if last.Background {
		sendLinesToSyslog(trace)
	}
}

func sendLinesToSyslog(text string) {
	system, err := syslog.New(syslog.LOG_DAEMON, "gpufs")
	if err != nil {
		return
	}
	defer func() { _ = system.Close() }()
	for line := range strings.Lines(text) {
		_ = system.Err(line) // There is nowhere else to report this.
	}
}

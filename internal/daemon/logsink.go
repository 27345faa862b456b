package daemon

import (
	"bytes"
	"fmt"
	"io"
	"log/syslog"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/daemon/supervisor"
	"github.com/gpufs/gpufs/internal/store"
)

const (
	// maxLogFileBytes is the size at which the log file is rotated. One older file is kept.
	maxLogFileBytes = 1 << 20
	// logFilePreallocation is the disk space that is allocated beyond the end of the log file. The most important lines are
	// written when the disk is full, so their space is taken early.
	logFilePreallocation = 128 << 10
)

// logSink is the writer behind the daemon log. Each write is one line. It buffers the lines until open is called, so that a
// mount that is refused leaves no file behind. The daemon keeps serving if the daemon log cannot be written.
type logSink struct {
	// isPrivate is set once the store is known to be encrypted. See privatelog.go.
	isPrivate atomic.Bool
	// stderrIsJournal is set at the start, before descriptor 2 is redirected.
	stderrIsJournal bool

	mu       sync.Mutex // guards the fields below
	buffered []byte
	out      io.Writer // nil until open is called
	name     string    // of out, for the user
	// These are set if out is a file in the store.
	store *store.Opened
	file  *os.File
	size  int64
	// shareFile is called with each file that is opened, so that the supervisor can write to it too.
	shareFile func(*os.File)
}

// openLog chooses where the daemon log goes, unless that has been chosen, and writes the buffered lines there.
func (d *daemon) openLog() {
	d.logSink.shareFile = func(file *os.File) { _ = d.link.Keep(supervisor.Files{logFile: file}) } // Without it, there is syslog.
	if err := d.logSink.open(d.inherited.Background, d.store); err != nil {
		d.log.Warn("the log cannot be kept in the store", "error", err)
	}
}

// open returns an error if the daemon log belongs in the store and had to go elsewhere. It uses the store only if the daemon
// is in the background.
func (l *logSink) open(background bool, opened *store.Opened) (err error) {
	l.mu.Lock()
	if l.out == nil {
		err = l.chooseDestination(background, opened)
	}
	buffered := l.buffered
	l.buffered = nil
	l.mu.Unlock()
	for line := range bytes.Lines(buffered) {
		_, _ = l.Write(line)
	}
	return err
}

func (l *logSink) chooseDestination(background bool, opened *store.Opened) (fileErr error) {
	sendCrashesTo(nil)
	switch {
	case l.stderrIsJournal:
		l.out, l.name = priorityWriter(writeToJournal), "the journal: journalctl "+journalMatch()
		return nil
	case !background:
		l.out, l.name = os.Stderr, "standard error"
		return nil
	case opened.AllowsLocalFiles:
		l.store = opened
		if fileErr = l.openFile(); fileErr == nil {
			return nil
		}
	}
	l.out, l.name = io.Discard, "nowhere"
	if system, err := syslog.New(syslog.LOG_DAEMON, "gpufs"); err == nil {
		l.out, l.name = toSyslog(system), "syslog"
		if !l.isPrivate.Load() {
			sendCrashesToSyslog()
		}
	}
	return fileErr
}

// journalMatch selects the mount's entries in the journal. A service's invocation also covers the supervisor and the earlier
// daemons, whose last lines say why they crashed.
func journalMatch() string {
	if invocation := os.Getenv("INVOCATION_ID"); invocation != "" {
		return "_SYSTEMD_INVOCATION_ID=" + invocation
	}
	return fmt.Sprint("_PID=", os.Getpid())
}

func (l *logSink) openFile() error {
	file, err := l.store.OpenLocalFile("gpufs.log", os.O_WRONLY|os.O_CREATE|os.O_APPEND)
	if err != nil {
		return err
	}
	if l.file != nil {
		_ = l.file.Close()
	}
	l.out, l.file, l.name = file, file, file.Name()
	l.size, _ = file.Seek(0, io.SeekEnd)
	if !l.isPrivate.Load() {
		sendCrashesTo(file)
	}
	l.shareFile(file)
	return nil
}

func (l *logSink) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.out == nil {
		l.buffered = append(l.buffered, line...)
		return len(line), nil
	}
	l.size += int64(len(line))
	if l.file != nil && l.size > maxLogFileBytes && os.Rename(l.name, l.name+".old") == nil {
		_ = l.openFile() // If this fails, the old file stays in use.
	}
	if l.file != nil {
		_ = unix.Fallocate(int(l.file.Fd()), unix.FALLOC_FL_KEEP_SIZE, l.size, logFilePreallocation)
	}
	return l.out.Write(line)
}

// destination tells the user where to find the daemon log.
func (l *logSink) destination() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.name
}

// priorityWriter adapts the journal or syslog, which record the time and the level themselves. It strips both from a line of
// slog's text format.
type priorityWriter func(priority syslog.Priority, message string) error

var priorities = map[string]syslog.Priority{"INFO": syslog.LOG_INFO, "WARN": syslog.LOG_WARNING, "ERROR": syslog.LOG_ERR}

func (send priorityWriter) Write(line []byte) (int, error) {
	_, rest, _ := bytes.Cut(line, []byte(" level="))
	level, message, _ := bytes.Cut(rest, []byte(" "))
	return len(line), send(priorities[string(level)], string(message))
}

func writeToJournal(priority syslog.Priority, message string) error {
	_, err := fmt.Fprintf(os.Stderr, "<%d>%s", priority, message)
	return err
}

func toSyslog(system *syslog.Writer) priorityWriter {
	return func(priority syslog.Priority, message string) error {
		switch priority {
		case syslog.LOG_ERR:
			return system.Err(message)
		case syslog.LOG_WARNING:
			return system.Warning(message)
		}
		return system.Info(message)
	}
}

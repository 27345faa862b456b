package main

import (
	"bytes"
	"fmt"
	"io"
	"log/syslog"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"

	"github.com/coreos/go-systemd/v22/journal"
)

// A log file is started anew at this size, and the one before it is kept.
const longestLog = 1 << 20

// logSink is where a daemon's log goes, a line to a write. It holds lines back until the mount works, so that a mount
// that is refused leaves nothing behind. A log that cannot be written is no reason to stop serving.
type logSink struct {
	mu    sync.Mutex // guards all below
	early []byte
	out   io.Writer
	name  string
	file  *os.File // if out is a file in the store
	size  int64
}

func (l *logSink) open(d *daemon) {
	l.mu.Lock()
	folder := d.opened.logFolder(d.options.readOnly())
	toJournal, _ := journal.StderrIsJournalStream() // in doubt it is not
	switch l.out, l.name = io.Discard, "nowhere"; {
	case toJournal:
		l.out, l.name = prioritized(writeToJournal), fmt.Sprintf("the journal: journalctl _PID=%d", os.Getpid())
	case !d.background:
		l.out, l.name = os.Stderr, "standard error"
	case folder != "":
		l.openFile(filepath.Join(folder, "gpufs.log"))
	default:
		if system, err := syslog.New(syslog.LOG_DAEMON, "gpufs"); err == nil {
			l.out, l.name = toSyslog(system), "syslog"
		}
	}
	early := l.early
	l.mu.Unlock()
	for line := range bytes.Lines(early) {
		_, _ = l.Write(line)
	}
}

// prioritized is a log that keeps the time and the level by itself.
type prioritized func(priority syslog.Priority, message string) error

var priorities = map[string]syslog.Priority{"INFO": syslog.LOG_INFO, "WARN": syslog.LOG_WARNING, "ERROR": syslog.LOG_ERR}

func (send prioritized) Write(line []byte) (int, error) {
	_, rest, _ := bytes.Cut(line, []byte(" level="))
	level, message, _ := bytes.Cut(rest, []byte(" "))
	return len(line), send(priorities[string(level)], string(message))
}

func writeToJournal(priority syslog.Priority, message string) error {
	_, err := fmt.Fprintf(os.Stderr, "<%d>%s", priority, message)
	return err
}

func toSyslog(system *syslog.Writer) prioritized {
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

func (l *logSink) openFile(path string) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return
	}
	if l.file != nil {
		_ = l.file.Close()
	}
	l.out, l.file, l.name = file, file, path
	l.size, _ = file.Seek(0, io.SeekEnd)
	_ = debug.SetCrashOutput(file, debug.CrashOptions{})
}

func (l *logSink) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.out == nil {
		l.early = append(l.early, line...)
		return len(line), nil
	}
	if l.size += int64(len(line)); l.file != nil && l.size > longestLog && os.Rename(l.name, l.name+".old") == nil {
		l.openFile(l.name)
	}
	return l.out.Write(line)
}

func (l *logSink) place() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.name
}

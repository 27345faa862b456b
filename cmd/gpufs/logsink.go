package main

import (
	"io"
	"log/syslog"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"
)

// A log file is started anew at this size, and the one before it is kept.
const longestLog = 1 << 20

// logSink is where a daemon's log goes. It holds lines back until the mount works, so that a mount that is refused
// leaves nothing behind. A log that cannot be written is no reason to stop serving.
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
	switch l.out, l.name = io.Discard, "nowhere"; {
	case !d.background:
		l.out, l.name = os.Stderr, "standard error"
	case !d.options.readOnly():
		l.openFile(filepath.Join(d.store, "gpufs.log"))
	default:
		if system, err := syslog.New(syslog.LOG_DAEMON|syslog.LOG_INFO, "gpufs"); err == nil {
			l.out, l.name = system, "syslog"
		}
	}
	early := l.early
	l.mu.Unlock()
	_, _ = l.Write(early)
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

func (l *logSink) Write(lines []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.out == nil {
		l.early = append(l.early, lines...)
		return len(lines), nil
	}
	if l.size += int64(len(lines)); l.file != nil && l.size > longestLog && os.Rename(l.name, l.name+".old") == nil {
		l.openFile(l.name)
	}
	return l.out.Write(lines)
}

func (l *logSink) place() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.name
}

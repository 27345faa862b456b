package main

import (
	"crypto/rand"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// keyFile returns the path of a file with a random passphrase, which is made on first use.
func (f *filesystem) keyFile() string {
	path := filepath.Join(f.folder, "key")
	if !exists(path) {
		must(os.WriteFile(path, []byte(rand.Text()), 0o600))
	}
	return path
}

// mountGocryptfs runs gocryptfs with its defaults, which are AES-256-GCM and encrypted names. It stays in the foreground,
// so that unmount can wait for it to exit.
func (f *filesystem) mountGocryptfs() {
	if !exists(f.store) {
		must(os.Mkdir(f.store, 0o700))
		command(*gocryptfsPath, "-q", "-init", "-passfile", f.keyFile(), f.store)
	}
	f.server = exec.Command(*gocryptfsPath, "-q", "-fg", "-nosyslog", "-passfile", f.keyFile(), f.store, f.mountpoint)
	f.server.Stderr = os.Stderr
	must(f.server.Start())
	for start := time.Now(); deviceOf(f.mountpoint) == deviceOf(f.folder); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			must(errors.Join(errors.New("gocryptfs did not mount"), f.server.Process.Kill(), f.server.Wait()))
		}
	}
}

func deviceOf(path string) uint64 {
	var stat unix.Stat_t
	must(unix.Stat(path, &stat))
	return stat.Dev
}

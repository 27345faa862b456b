package main

import (
	"fmt"
	"os"
	"runtime/pprof"
)

// profileVariable has a daemon write a CPU profile, to a file named for its value and the pid.
const profileVariable = "GPUFS_PROFILE"

func (d *daemon) startProfile() (stop func()) {
	prefix := os.Getenv(profileVariable)
	if prefix == "" {
		return func() {}
	}
	file, err := os.Create(fmt.Sprint(prefix, os.Getpid()))
	if err == nil {
		err = pprof.StartCPUProfile(file)
	}
	if err != nil {
		d.log.Warn("there will be no profile", "error", err)
	}
	return func() {
		pprof.StopCPUProfile()
		_ = file.Close() // the profile is an extra
	}
}

// Package threads tells when a process that has been killed can no longer change any file. It holds no state.
//
// A thread that sends a FUSE notification may wait in the kernel for a request that its own process has read and not
// answered. Not even SIGKILL ends that wait, so the process lingers, with all its descriptors, until another one answers the
// request. Such a thread takes a special name for the duration, since /proc shows names to every user.
package threads

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// name is the name of a thread as prctl takes it, padded with zeros.
type name [16]byte

const notifyingName = "gpufs-notify"

// Notifying runs a function that sends FUSE notifications and writes to no other file.
func Notifying(notify func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, during name
	copy(during[:], notifyingName)
	prctlName(unix.PR_GET_NAME, &before)
	prctlName(unix.PR_SET_NAME, &during)
	defer prctlName(unix.PR_SET_NAME, &before)
	notify()
}

// prctlName cannot fail, since its pointer is valid.
func prctlName(option uintptr, n *name) {
	_, _, _ = unix.RawSyscall(unix.SYS_PRCTL, option, uintptr(unsafe.Pointer(n)), 0)
}

// AreHarmless reports whether each thread of a killed process has either begun to exit or is inside Notifying. The process
// must be a child that the caller has not reaped. If /proc does not tell, the answer is false.
func AreHarmless(pid int) bool {
	// In the /proc of another pid namespace, the number would mean another process.
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return false
	}
	tasks, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	if err != nil {
		return false
	}
	for _, task := range tasks {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/stat", pid, task.Name()))
		isGone := errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH)
		if !isGone && !isHarmless(stat) {
			return false
		}
	}
	return true
}

// isHarmless takes the text of a thread's stat file, which proc_pid_stat(5) describes.
func isHarmless(stat []byte) bool {
	const (
		flagsField = 6   // counted from the field after the name
		exiting    = 0x4 // PF_EXITING in include/linux/sched.h
	)
	start, end := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	fields := bytes.Fields(stat[end+1:])
	if start < 0 || end < start || len(fields) <= flagsField {
		return false
	}
	flags, err := strconv.ParseUint(string(fields[flagsField]), 10, 64)
	return err == nil && flags&exiting != 0 || string(stat[start+1:end]) == notifyingName
}

package daemon

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"log/syslog"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/daemon/supervisor"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// This file is the part of the package that runs in the supervisor's process.

var hooks = supervisor.Hooks{
	Begin:   func() { _ = abortOnCrash() }, // Each daemon warns if this does not work.
	Buried:  logTraces,
	Abandon: abandon,
}

// IsSpawned reports whether Spawn has started this process.
func IsSpawned() bool { return os.Getenv(readyVariable) != "" }

// Run makes this process the supervisor of a new mount, and returns once that has ended. If Spawn started the process, the
// first daemon reports to it how the start went. The process must exit when Run returns.
func Run(config Config) (err error) {
	first := inheritance{
		Store: api.Text(config.Store), IsDefaultStore: config.IsDefaultStore, Mountpoint: api.Text(config.Mountpoint),
		Options: api.Texts(config.OptionLists), MountID: rand.Text(), TicketKey: rand.Text(),
	}
	files := supervisor.Files{}
	if secret, err := config.secretForFirstDaemon(); err != nil {
		return err
	} else if secret != nil {
		files[secretFile] = secret
	}
	program := os.Getenv(readyVariable)
	if program != "" {
		syscall.CloseOnExec(readyDescriptor)
		first.Background, files[readyFile] = true, os.NewFile(readyDescriptor, readyFile)
	} else if program, err = supervisor.Program(); err != nil {
		return err
	}
	state, err := json.Marshal(first)
	if err != nil {
		return err
	}
	return supervisor.Run(supervisor.Config{
		Program: api.Text(program), Arguments: []api.Text{first.Store, first.Mountpoint}, NotifiesSystemd: !first.Background,
	}, state, files, hooks)
}

// RunAs makes this process what a supervisor has started it as. The process must exit when RunAs returns.
func RunAs(role string) error {
	if role == supervisor.RoleSupervisor {
		return supervisor.Resume(hooks)
	}
	return runDaemon()
}

// abandon says in the daemon log and in syslog that the mount is dead.
func abandon(state json.RawMessage, files supervisor.Files, reason error, lingers bool) {
	var last inheritance
	_ = json.Unmarshal(state, &last) // Without the state, the message only lacks the mountpoint.
	message := fmt.Sprintf("giving up the mount on %s, because %v; every call there now fails, and changes in the last 5 seconds "+
		"without fsync may be lost; mount again", last.Mountpoint, reason)
	human.Tell(os.Stderr, message)
	var outputs []io.Writer
	if file := files[logFile]; file != nil {
		outputs = append(outputs, file)
	}
	if last.Background {
		if system, err := syslog.New(syslog.LOG_DAEMON, "gpufs"); err == nil {
			outputs = append(outputs, toSyslog(system))
		}
	}
	// Once the connection has ended, Linux may give its device number to another filesystem.
	if lingers && isConnected(files[devicePrefix+"0"]) {
		if err := mounttable.AbortConnection(last.Device); err != nil {
			message += fmt.Sprintf("; if calls hang instead (%v), run umount -f as root", err)
		}
	}
	for _, output := range outputs {
		slog.New(slog.NewTextHandler(output, nil)).Error(message)
	}
}

// isConnected reports whether a descriptor of /dev/fuse still belongs to a filesystem.
func isConnected(device *os.File) bool {
	polled := []unix.PollFd{{Fd: int32(device.Fd())}}
	_, _ = unix.Poll(polled, 0) // After an error, the connection is taken to be alive.
	return polled[0].Revents&unix.POLLERR == 0
}

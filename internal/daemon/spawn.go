package daemon

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/gpufs/gpufs/internal/daemon/supervisor"
	"github.com/gpufs/gpufs/internal/text/errorlines"
	"github.com/gpufs/gpufs/internal/text/human"
)

// A mount in the background reports on its start through a pipe, which is the supervisor's descriptor readyDescriptor. The
// variable readyVariable in its environment says that it has one, and holds the path of the program. The first daemon writes
// the lines that the user should see, and then a last line that starts with endMark. The rest of that line is the error, or is
// empty if the mount works.
const (
	readyVariable   = "GPUFS_READY"
	readyDescriptor = 3
	endMark         = "\x00"
)

// Spawn starts a supervisor in the background, and returns once it has mounted or failed. It copies the daemon's messages to
// user. If ctx ends before the mount is ready, the start is cancelled.
func Spawn(ctx context.Context, config Config, user io.Writer) error {
	program, err := supervisor.Program()
	if err != nil {
		return err
	}
	binary, err := os.Executable()
	if err != nil {
		return err
	}
	secret, err := config.packSecret()
	if err != nil {
		return err
	}
	defer func() { _ = secret.Close() }() // It may be nil.
	fromDaemon, toParent, err := os.Pipe()
	if err != nil {
		return err
	}
	args := []string{"mount", "--foreground", "--options=" + strings.Join(config.publicOptions(), ",")}
	if !config.IsDefaultStore {
		args = append(args, string(config.Store))
	}
	child := exec.Command(binary, append(args, config.Mountpoint)...)
	child.Args[0] = "gpufs"
	child.Dir = "/"
	child.Env = append(os.Environ(), readyVariable+"="+program)
	child.ExtraFiles = []*os.File{toParent}
	if secret != nil {
		child.Env, child.ExtraFiles = append(child.Env, secretVariable+"=1"), append(child.ExtraFiles, secret)
	}
	child.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(child.Start(), toParent.Close()); err != nil {
		return err
	}
	// The mount has a session of its own, so the terminal's signals do not reach it.
	stopForwarding := context.AfterFunc(ctx, func() { _ = child.Process.Signal(syscall.SIGTERM) }) // It may have exited.
	defer stopForwarding()

	for lines := bufio.NewScanner(fromDaemon); lines.Scan(); {
		text, isLast := strings.CutPrefix(lines.Text(), endMark)
		switch {
		case !isLast:
			_, _ = fmt.Fprintln(user, text) // The mount does not depend on a message.
		case text != "":
			// The store is free only once the daemon has exited.
			_ = child.Wait()
			return errors.New(text)
		case stopForwarding():
			return nil
		default:
			// The signal came just as the mount became ready, so the daemon unmounts again.
			return errors.Join(errStartCancelled, child.Wait())
		}
	}
	err = child.Wait()
	if ctx.Err() != nil {
		return errStartCancelled
	}
	return fmt.Errorf("the daemon died (%w); mount with -f to see why", err)
}

// runDaemon makes this process a daemon, and returns once it has closed the store.
func runDaemon() error {
	link, err := supervisor.Attach()
	if err != nil {
		return err
	}
	if err := detachStderr(); err != nil {
		link.Exiting(err)
		return err
	}
	d, err := newDaemon(link)
	if err != nil {
		link.Exiting(err)
		return err
	}
	toParent := d.take(readyFile)
	if toParent == nil {
		return d.forLog(d.run(func() {}))
	}
	d.user = toParent
	// Until the daemon log is open, only the parent can show a crash.
	sendCrashesTo(toParent)
	// Writes to the pipe are unchecked, because the outcome is the same whether or not the parent is still there.
	err = d.run(func() {
		_, _ = toParent.WriteString(endMark + "\n")
		_ = toParent.Close()
	})
	err = d.forLog(err)
	if err != nil {
		lines := errorlines.Split(err)
		last := len(lines) - 1
		for _, line := range lines[:last] {
			human.Tell(toParent, line)
		}
		_, _ = toParent.WriteString(endMark + human.Escape(lines[last]) + "\n")
	}
	return err
}

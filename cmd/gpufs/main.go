// Command gpufs mounts and manages filesystems that compress on the GPU.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
)

// usageError is a wrong command line, as against a command that failed.
type usageError struct{ error }

func main() {
	started := false
	root := &cobra.Command{
		Use:           "gpufs",
		Short:         "A filesystem that compresses on the GPU",
		SilenceUsage:  true,
		SilenceErrors: true,
		// What goes wrong before this is found by cobra, and is wrong usage.
		PersistentPreRun: func(*cobra.Command, []string) { started = true },
	}
	root.AddCommand(mountCommand(), unmountCommand(), statsCommand(), fsckCommand(), compactCommand(), benchCommand(),
		duCommand(), setCommand(), recompressCommand(), snapshotCommand(), cloneCommand(), dedupCommand())

	command, err := root.ExecuteC()
	if err == nil {
		return
	}
	if !started {
		err = usageError{fmt.Errorf("%s; see %s --help", strings.Join(strings.Fields(err.Error()), " "), command.CommandPath())}
	}
	tell(os.Stderr, err.Error())
	if _, wrongUsage := errors.AsType[usageError](err); wrongUsage {
		os.Exit(2)
	}
	os.Exit(1)
}

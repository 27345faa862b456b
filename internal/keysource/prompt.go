package keysource

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/gpufs/gpufs/internal/text/human"
)

func hasTerminal() bool { return term.IsTerminal(unix.Stdin) }

// ask reads a line without showing it. If a signal interrupts that, the terminal gets its echo back.
func ask(question string) ([]byte, error) {
	before, err := term.GetState(unix.Stdin)
	if err != nil {
		return nil, err
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	defer signal.Stop(signals)
	defer func() { _ = term.Restore(unix.Stdin, before) }() // It fails only if the terminal has gone.
	// Echo goes off before the question shows, or a quick answer would be visible.
	if settings, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS); err == nil {
		settings.Lflag &^= unix.ECHO
		_ = unix.IoctlSetTermios(unix.Stdin, unix.TCSETS, settings) // ReadPassword reports a failure.
	}
	_, _ = fmt.Fprintf(os.Stderr, "%s: ", human.Escape(question))
	defer func() { _, _ = fmt.Fprintln(os.Stderr) }()

	type answer struct {
		line []byte
		err  error
	}
	answered := make(chan answer, 1)
	go func() {
		line, err := term.ReadPassword(unix.Stdin)
		answered <- answer{line, err}
	}()
	select {
	case a := <-answered:
		if a.err != nil {
			return nil, fmt.Errorf("no passphrase was typed: %w", a.err)
		}
		return a.line, nil
	case <-signals:
		return nil, errors.New("the prompt was interrupted, and nothing has changed")
	}
}

func askTwice(question string) ([]byte, error) {
	first, err := ask(question)
	if err != nil || len(first) == 0 {
		return first, err
	}
	second, err := ask("Type it again")
	defer clear(second)
	if err == nil && !bytes.Equal(first, second) {
		err = errors.New("the two passphrases differ, and nothing has changed; try again")
	}
	return first, err
}

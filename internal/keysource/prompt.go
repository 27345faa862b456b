package keysource

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/gpufs/gpufs/internal/text/human"
)

func hasTerminal() bool { return term.IsTerminal(unix.Stdin) }

// ask reads a line without showing it. If a signal interrupts that, the terminal gets its echo back. term.ReadPassword cannot
// promise that, since it would change the terminal's settings in the goroutine that is left behind.
func ask(question string) ([]byte, error) {
	before, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS)
	if err != nil {
		return nil, err
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	defer signal.Stop(signals)
	// Echo goes off before the question shows, or a quick answer would be visible.
	silent := *before
	silent.Lflag = silent.Lflag&^unix.ECHO | unix.ICANON | unix.ISIG
	silent.Iflag |= unix.ICRNL
	if err := unix.IoctlSetTermios(unix.Stdin, unix.TCSETS, &silent); err != nil {
		return nil, err
	}
	defer func() { _ = unix.IoctlSetTermios(unix.Stdin, unix.TCSETS, before) }() // It fails only if the terminal has gone.
	_, _ = fmt.Fprintf(os.Stderr, "%s: ", human.Escape(question))
	defer func() { _, _ = fmt.Fprintln(os.Stderr) }()

	type answer struct {
		line []byte
		err  error
	}
	answered := make(chan answer, 1)
	go func() {
		// In canonical mode, a read returns at most one line.
		line, err := bufio.NewReader(os.Stdin).ReadSlice('\n')
		answered <- answer{applyBackspaces(bytes.TrimRight(line, "\r\n")), err}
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

// applyBackspaces edits a line in place. It is for a keyboard that sends ^H to a terminal that erases with another character.
func applyBackspaces(line []byte) []byte {
	edited := line[:0]
	for _, b := range line {
		if b == '\b' {
			_, size := utf8.DecodeLastRune(edited)
			edited = edited[:len(edited)-size]
		} else {
			edited = append(edited, b)
		}
	}
	clear(line[len(edited):])
	return edited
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

package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

// printable escapes what a file name could use to break a line or to steer a terminal.
func printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if r == utf8.RuneError && size == 1 || !unicode.IsGraphic(r) {
			out.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		} else {
			out.WriteRune(r)
		}
		text = text[size:]
	}
	return out.String()
}

// tell writes one line for the user. There is nobody to tell if that fails.
func tell(w io.Writer, text string) { _, _ = fmt.Fprintln(w, "gpufs:", printable(text)) }

func printJSON[T stats | []stats | fsckResult](value T) error {
	out := json.NewEncoder(os.Stdout)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(value)
}

func humanBytes(bytes int64) string {
	if bytes < 1<<10 {
		return fmt.Sprintf("%d B", bytes)
	}
	value, unit := float64(bytes)/1024, 0
	for ; value >= 1024; unit++ {
		value /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", value, "KMGTPE"[unit])
}

// progressBar draws on standard error, if that is a terminal.
type progressBar struct {
	label string
	drawn time.Time
}

func (p *progressBar) update(done, total int64) error {
	if _, err := unix.IoctlGetTermios(int(os.Stderr.Fd()), unix.TCGETS); err == nil && time.Since(p.drawn) > 100*time.Millisecond {
		const width = 30
		share := min(float64(done)/float64(max(total, 1)), 1)
		fmt.Fprintf(os.Stderr, "\r%s [%-*s] %3.0f%%  %s of %s\x1b[K", p.label, width, strings.Repeat("=", int(share*width)),
			100*share, humanBytes(done), humanBytes(total))
		p.drawn = time.Now()
	}
	return nil
}

func (p *progressBar) erase() {
	if !p.drawn.IsZero() {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}

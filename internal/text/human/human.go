// Package human formats sizes, counts and file names for people to read, and parses the sizes and counts that they type.
package human

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Escape replaces each character that could break a line or control a terminal, and each byte that is not UTF-8, with a
// backslash escape. Any text that may contain a file name must pass through it before it is printed.
func Escape(text string) string {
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

// Tell writes a message as one escaped line that starts with "gpufs:". It ignores a failed write, since there is nowhere
// left to report one.
func Tell(w io.Writer, message string) { _, _ = fmt.Fprintln(w, "gpufs:", Escape(message)) }

// Bytes formats a size in binary units, as in "1.5 GiB".
func Bytes(bytes int64) string {
	if bytes < 1<<10 {
		return fmt.Sprintf("%d B", bytes)
	}
	value, unit := float64(bytes)/1024, 0
	for ; value >= 1024; unit++ {
		value /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", value, "KMGTPE"[unit])
}

// Count formats a number with the matching form of a noun, as in "1 file" and "2 files".
func Count(n int64, singular, plural string) string {
	if n == 1 {
		return "1 " + singular
	}
	return fmt.Sprintf("%d %s", n, plural)
}

// Files formats a number of files.
func Files(n int64) string { return Count(n, "file", "files") }

// Blocks formats a number of blocks.
func Blocks(n int64) string { return Count(n, "block", "blocks") }

// Inodes formats a number of files and directories.
func Inodes(n int64) string { return Count(n, "file or directory", "files and directories") }

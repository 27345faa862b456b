package redact

import (
	"regexp"
	"strings"
)

var (
	// cause matches the lines in which the Go runtime gives its own reason for a crash.
	cause     = regexp.MustCompile(`^\t?(fatal error: |panic: runtime error: |SIG[A-Z]+: )[^"]*|^\[signal SIG[A-Z]+: [a-z -]*[a-z] code`)
	goroutine = regexp.MustCompile(`^(goroutine \d+) [^\[]*(\[[\w ,.()]+)`)
	// A frame takes two lines: a call, and then its place in the source.
	call  = regexp.MustCompile(`^created by \S+|^(\S+)\([^(]*\)$`)
	place = regexp.MustCompile(`^\t[^"]+\.(go|s):\d+`)
)

// Trace reduces what the Go runtime prints in a crash to its cause, and to the functions and source lines of each goroutine.
// It leaves out arguments, registers and the values of panics, which can hold parts of names, contents or keys.
func Trace(output string) string {
	var kept []string
	lines := strings.Split(output, "\n")
	for i, line := range lines {
		if found := goroutine.FindStringSubmatch(line); found != nil {
			kept = append(kept, "", found[1]+" "+found[2]+"]:")
		} else if cause.MatchString(line) {
			kept = append(kept, strings.TrimSuffix(strings.TrimPrefix(cause.FindString(line), "["), " code"))
		} else if strings.HasPrefix(line, "panic: ") {
			kept = append(kept, "panic: "+hidden)
		} else if found := call.FindStringSubmatch(line); found != nil && i+1 < len(lines) && place.MatchString(lines[i+1]) {
			function := found[0]
			if found[1] != "" {
				function = found[1] + "(...)"
			}
			kept = append(kept, function, place.FindString(lines[i+1]))
		}
	}
	return strings.TrimSpace(strings.Join(kept, "\n"))
}

package human

import (
	"fmt"
	"strings"
)

// ShellWord quotes a name, if it needs that, for a command that the user may paste into a shell. The result is printable.
func ShellWord(name string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:,@"
	if name != "" && strings.Trim(name, plain) == "" {
		return name
	}
	if Escape(name) == name {
		return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
	}
	var quoted strings.Builder
	for _, c := range []byte(name) {
		if strings.IndexByte(plain, c) >= 0 {
			quoted.WriteByte(c)
		} else {
			fmt.Fprintf(&quoted, `\%03o`, c)
		}
	}
	return "$'" + quoted.String() + "'"
}

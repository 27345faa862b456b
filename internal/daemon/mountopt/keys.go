package mountopt

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// The later of key_file= and key_command= replaces the other.

func parseKeyFile(o *Options, value string) error {
	if value == "" {
		return errors.New("the value is empty; name a file that has the key")
	}
	o.Key.File, o.Key.Command = value, ""
	return nil
}

func parseKeyCommand(o *Options, value string) error {
	if value == "" {
		return errors.New("the value is empty; give a command that prints the key")
	}
	o.Key.File, o.Key.Command = "", value
	return nil
}

// keyOf returns an option's name as the tables spell it.
func keyOf(option string) string {
	key, _, _ := strings.Cut(option, "=")
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(key)), "-", "_")
}

// IsKeyCommand reports whether an option is key_command=.
func IsKeyCommand(option string) bool { return keyOf(option) == "key_command" }

// WithAbsoluteKeyFile adds an option to the lists that they were parsed from, if the path of the key file is relative.
func (o *Options) WithAbsoluteKeyFile(lists []string) ([]string, error) {
	if o.Key.File == "" || filepath.IsAbs(o.Key.File) {
		return lists, nil
	}
	path, err := filepath.Abs(o.Key.File)
	o.Key.File = path
	return append(slices.Clip(lists), "key_file="+Quote(path)), err
}

// secretOptions are what a user may try in order to give a key itself. Their errors, which may go to a log, leave the value out.
var secretOptions = []string{"key", "pass", "passwd", "password", "passphrase", "secret", "encrypt"}

func errSecretOption(key string) error {
	return fmt.Errorf("%w %s=; a key never goes on a command line, so write encrypt with key_file=FILE or key_command=COMMAND", errUnknownOption, key)
}

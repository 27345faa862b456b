// Package policy has the words for a codec.Setting, which mount options, gpufs set and extended attributes share.
package policy

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpufs/gpufs/codec"
)

// XattrPrefix and a key make the extended attribute in which a file or directory keeps its choice.
const XattrPrefix = "user.gpufs."

// Keys are the parts of a setting.
var Keys = [...]string{"codec", "level", "filter"}

// Apply changes one part of a setting. The value may be in any letter case.
func Apply(s *codec.Setting, key, value string) (err error) {
	switch value = strings.ToLower(value); key {
	case "codec":
		s.Codec, err = codec.Parse(value)
		return err
	case "level":
		level, err := strconv.ParseUint(value, 10, 31)
		if err != nil {
			return fmt.Errorf("%q is not a number; use %d to %d", value, codec.MinLevel, codec.MaxLevel)
		}
		s.Level = int(level)
		return s.Check()
	case "filter":
		if s.Filter = value == "auto"; !s.Filter && value != "none" {
			return errors.New("use one of auto none")
		}
		return nil
	}
	return CheckKey(key)
}

// CheckKey returns an error that says which keys there are.
func CheckKey(key string) error {
	if !slices.Contains(Keys[:], key) {
		return fmt.Errorf("unknown key %q; use one of %s", key, strings.Join(Keys[:], ", "))
	}
	return nil
}

// Values returns the word for each key.
func Values(s codec.Setting) [len(Keys)]string {
	filter := "none"
	if s.Filter {
		filter = "auto"
	}
	return [...]string{s.Codec.String(), strconv.Itoa(s.Level), filter}
}

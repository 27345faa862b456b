package mountopt

import (
	"slices"
	"strings"
)

// ChangeFlags returns the flags of mount(2) that result when some options are applied to a mount's present ones.
func ChangeFlags(flags uintptr, lists []string) (uintptr, error) {
	o := Options{Flags: flags}
	for _, option := range Split(lists) {
		if err := o.apply(option); err != nil {
			return flags, err
		}
	}
	return o.Flags, nil
}

// Compact splits lists of options, and drops each one that a later one of the same name makes needless.
func Compact(lists []string) []string {
	meaning := func(options []string) Options {
		parsed, _ := Parse(slices.DeleteFunc(slices.Clone(options), IsUnknown)) // The caller has checked the values.
		return parsed
	}
	nameOf := func(option string) string {
		name, _, _ := strings.Cut(option, "=")
		return name
	}
	options := Split(lists)
	wanted := meaning(options)
	for i := len(options) - 2; i >= 0; i-- {
		isRepeated := slices.ContainsFunc(options[i+1:], func(later string) bool { return nameOf(later) == nameOf(options[i]) })
		// An earlier codec= may have set the level too.
		if without := slices.Concat(options[:i], options[i+1:]); isRepeated && meaning(without) == wanted {
			options = without
		}
	}
	return options
}

// Amend returns the present options followed by the given ones. A new codec drops the old one, and with it a level that was
// written as in zstd:6.
func Amend(present, given []string) []string {
	isCodec := func(option string) bool {
		name, _, _ := strings.Cut(strings.ToLower(strings.TrimSpace(option)), "=")
		return name == "codec" || strings.HasPrefix(name, "compress")
	}
	present, given = Split(present), Split(given)
	if slices.ContainsFunc(given, isCodec) {
		present = slices.DeleteFunc(present, isCodec)
	}
	return append(present, given...)
}

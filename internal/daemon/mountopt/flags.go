package mountopt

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

package api

// MaxSizeArgs are the arguments of SetMaxSize.
type MaxSizeArgs struct {
	// Bytes is required, so that a client cannot remove the cap by mistake. Zero removes it.
	Bytes *int64 `json:"bytes,omitempty"`
}

// MaxSize holds the two caps on a store's size. Zero means none.
type MaxSize struct {
	// Stored is kept with the store. A read-only mount ignores it, and reports zero.
	Stored int64 `json:"stored_bytes"`
	// Option is the mount option max_size=.
	Option int64 `json:"option_bytes"`
}

// InEffect returns the lower of the two caps, or zero if there is neither.
func (m MaxSize) InEffect() int64 {
	if m.Stored == 0 || m.Option == 0 {
		return max(m.Stored, m.Option)
	}
	return min(m.Stored, m.Option)
}

package index

// A stamp is a short string that the index stores for its owner, and does not interpret. The owner sets it before it applies a
// commit. Every transaction writes it to the file, so the file's stamp is at least as new as any change in the file, even after
// a crash in the middle of a Flush. An encrypted store uses it to tie the file to one history of commits.

// SetStamp replaces the stamp. The next Flush stores it.
func (x *Index) SetStamp(stamp string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.stamp = stamp
}

// Stamp returns the last stamp that was set, or else that of the file. It is empty if there has never been one.
func (x *Index) Stamp() string {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.stamp
}

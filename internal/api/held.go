package api

// MeasureHeld finds the data of a tree that only snapshots have. It reads all the block maps that only snapshots have.
var MeasureHeld = Command[HeldArgs, Held]{Name: "measure-held", Repeatable: true}

// HeldArgs name a file or tree.
type HeldArgs struct {
	// Path is relative to the volume's root, and need not exist any more. An empty one means the root.
	Path Text `json:"path,omitempty"`
	// Inode is the number of what has the path now, or zero. It finds the tree in the snapshots that were taken before it moved.
	Inode uint64 `json:"inode,omitempty"`
}

// Held is the result of MeasureHeld.
type Held struct {
	// StoredBytes is the data that would be freed, at least, by deleting all of Snapshots. Those are listed oldest first.
	StoredBytes int64  `json:"stored_bytes"`
	Snapshots   []Text `json:"snapshots,omitempty"`
}

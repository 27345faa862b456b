package api

// DiffSnapshots lists the paths that differ between two trees. The list comes in replies of the type Part, and ends in the result.
var DiffSnapshots = Command[DiffArgs, ChangeList]{Name: "diff-snapshots", Repeatable: true}

// DiffArgs are the arguments of DiffSnapshots. Without New, the newer tree is the live one.
type DiffArgs struct {
	Old Text `json:"old,omitempty"`
	New Text `json:"new,omitempty"`
}

// ChangeList is a piece of the answer to DiffSnapshots.
type ChangeList struct {
	Changes []Change `json:"changes,omitempty"`
}

// Change is one difference between two trees.
type Change struct {
	Action string   `json:"action"`
	Path   Text     `json:"path"`
	From   Text     `json:"from,omitempty"`
	Type   string   `json:"type"`
	What   []string `json:"what,omitempty"`
}

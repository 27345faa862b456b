package api

import "time"

// NameSnapshots is ListSnapshots without the sizes, which would tell of other users' files.
var NameSnapshots = Command[ProofArgs, SnapshotNames]{Name: "name-snapshots", Repeatable: true, Users: WithSelfService}

// ProofArgs are the arguments of NameSnapshots.
type ProofArgs struct {
	// Proof shows that the client may read the directory of snapshots. An administrator needs none.
	Proof string `json:"proof,omitempty"`
}

// SnapshotNames holds the snapshots of a volume, the oldest first.
type SnapshotNames struct {
	Snapshots []SnapshotName `json:"snapshots,omitempty"`
}

// SnapshotName is the part of a Snapshot that any user may know.
type SnapshotName struct {
	Name Text      `json:"name"`
	Time time.Time `json:"time"`
}

package api

import "time"

// Command declares a command that takes an Args and returns a Result.
type Command[Args, Result any] struct {
	Name string
	// AllowsSubtree is set if a client that sees only a directory of the volume may run the command.
	AllowsSubtree bool
	// ChangesVolume is set if a read-only mount must refuse the command.
	ChangesVolume bool
	// Repeatable is set if the command is brief and may run twice, so that a client sends it again if its daemon goes.
	Repeatable bool
	// Users says who may run the command.
	Users Users
}

// Users is a class of clients.
type Users int

const (
	// Administrators are root and the daemon's user.
	Administrators Users = iota
	// WithSelfService adds all users of a mount that has the option self_service.
	WithSelfService
	// AnyUser is everybody who can use the mount.
	AnyUser
)

// The commands.
var (
	// Describe does nothing, so its reply has the daemon's Status at once, even while the store is stalled.
	Describe = Command[None, None]{Name: "describe", AllowsSubtree: true, Repeatable: true}
	// Greet is Describe for any user. A client that is no administrator gets only a part of the Status.
	Greet = Command[None, None]{Name: "greet", AllowsSubtree: true, Repeatable: true, Users: AnyUser}
	// Measure scans the index, which can take long.
	Measure = Command[None, Contents]{Name: "measure", AllowsSubtree: true, Repeatable: true}
	// Sync makes all changes durable. It also makes the daemon apply the flags of a remount.
	Sync = Command[SyncArgs, None]{Name: "sync", AllowsSubtree: true, Repeatable: true}
	// AwaitExit answers once the daemon has closed its store. It fails if not everything was stored.
	AwaitExit = Command[None, None]{Name: "await-exit", AllowsSubtree: true, Repeatable: true}
	// Check verifies the log, the index and every block.
	Check = Command[None, CheckReport]{Name: "check"}
	// Hold commits, and then keeps segments from removal until the client disconnects. An Update releases some earlier.
	Hold = Command[None, None]{Name: "hold"}
	// RecordBackup notes that a copy of the store has ended well. A read-only mount takes it too, but may not be able to store it.
	RecordBackup = Command[BackupArgs, None]{Name: "record-backup", Repeatable: true}
	// Restart hands the mount to a new daemon. The old one answers, once the new one is serving.
	Restart = Command[RestartArgs, None]{Name: "restart"}

	Compact    = Command[None, None]{Name: "compact", ChangesVolume: true}
	Dedup      = Command[TreeArgs, Outcome]{Name: "dedup", ChangesVolume: true, Users: WithSelfService}
	Recompress = Command[TreeArgs, Outcome]{Name: "recompress", ChangesVolume: true, Users: WithSelfService}
	Delta      = Command[DeltaArgs, Outcome]{Name: "delta", ChangesVolume: true, Users: WithSelfService}

	ListSnapshots   = Command[None, SnapshotList]{Name: "list-snapshots", Repeatable: true}
	CreateSnapshot  = Command[SnapshotArgs, Snapshot]{Name: "create-snapshot", ChangesVolume: true}
	DeleteSnapshot  = Command[SnapshotArgs, Outcome]{Name: "delete-snapshot", ChangesVolume: true}
	RestoreSnapshot = Command[SnapshotArgs, Restored]{Name: "restore-snapshot", ChangesVolume: true}

	// SetMaxSize stores a cap with the store, and applies it.
	SetMaxSize = Command[MaxSizeArgs, None]{Name: "set-max-size", ChangesVolume: true}

	ListFeatures   = Command[None, FeatureList]{Name: "list-features", Repeatable: true, Users: WithSelfService}
	EnableFeatures = Command[FeatureArgs, FeatureList]{Name: "enable-features", ChangesVolume: true}
)

// None is the type of the arguments or the result of a command that has none.
type None struct{}

// The daemon refuses an argument that it does not know. So every argument is tagged omitempty: a client that does not use a
// newer argument then still works with an older daemon.

// SyncArgs are the arguments of Sync.
type SyncArgs struct {
	// WithMappings makes the daemon first fetch the pages that were written through shared mappings from the kernel.
	WithMappings bool `json:"with_mappings,omitempty"`
}

// BackupArgs are the arguments of RecordBackup.
type BackupArgs struct {
	// Began is when the copy began, so the backup has every change up to then.
	Began time.Time `json:"began,omitzero"`
}

// RestartArgs are the arguments of Restart.
type RestartArgs struct {
	// Options are mount options that are added to the present ones. With Replace, they take their place instead.
	Options []Text `json:"options,omitempty"`
	Replace bool   `json:"replace,omitempty"`
}

// TreeArgs name the files and directories that a command works on, with everything under them.
type TreeArgs struct {
	Inodes []uint64 `json:"inodes,omitempty"`
	// Proofs has a proof for each inode that the client may read it. An administrator needs none.
	Proofs []string `json:"proofs,omitempty"`
}

// DeltaArgs are the arguments of Delta.
type DeltaArgs struct {
	Inodes []uint64 `json:"inodes,omitempty"`
	// Base is the inode number of the one base to use. If it is zero, the daemon finds bases among the files.
	Base uint64 `json:"base,omitempty"`
	// Proofs and BaseProof are as in TreeArgs.
	Proofs    []string `json:"proofs,omitempty"`
	BaseProof string   `json:"base_proof,omitempty"`
}

// SnapshotArgs name a snapshot.
type SnapshotArgs struct {
	Name Text `json:"name,omitempty"`
}

// FeatureArgs name format features.
type FeatureArgs struct {
	Names []string `json:"names,omitempty"`
}

// FeatureList holds the format features that the daemon knows, and any others that the store has.
type FeatureList struct {
	Features []Feature `json:"features,omitempty"`
}

// Feature describes a format feature.
type Feature struct {
	Name    string `json:"name"`
	Enabled bool   `json:"enabled"`
	// Known is false for a feature that a newer gpufs has enabled.
	Known bool `json:"known"`
	// Class is "read-compatible" or "incompatible".
	Class       string `json:"class"`
	Description string `json:"description"`
}

// Contents holds the sizes that only a scan of the index can find.
type Contents struct {
	// PlainBytes and StoredBytes are the size of all blocks, each counted once, before and after compression.
	PlainBytes  int64 `json:"plain_bytes"`
	StoredBytes int64 `json:"stored_bytes"`
	// SnapshotBytes is the part of StoredBytes that only snapshots refer to.
	SnapshotBytes int64 `json:"snapshot_bytes"`
	// DeltaPlainBytes and DeltaBytes are the parts of PlainBytes and StoredBytes that are stored as deltas.
	DeltaPlainBytes int64 `json:"delta_plain_bytes"`
	DeltaBytes      int64 `json:"delta_bytes"`
	// StrandedBytes is the part of StoredBytes that is kept only as the bases of deltas.
	StrandedBytes int64 `json:"stranded_bytes"`
}

// Outcome reports what a command did to the blocks of some files.
type Outcome struct {
	Files        int64 `json:"files"`
	LogicalBytes int64 `json:"logical_bytes"`
	Changed      int64 `json:"blocks_changed"`
	Unreadable   int64 `json:"blocks_unreadable"`
	// StoredBefore and StoredAfter are the stored bytes of the whole volume or, for a client who is no administrator, of the
	// files that were examined.
	StoredBefore int64 `json:"stored_bytes_before"`
	StoredAfter  int64 `json:"stored_bytes_after"`
	// Excluded counts the files whose setting allows no deltas.
	Excluded int64 `json:"files_excluded"`
	// Serving counts the files that could not take a named base, because they serve as bases themselves.
	Serving int64 `json:"files_serving"`
	// Held counts the blocks that a user's command has left alone, because something else may hold them too.
	Held int64 `json:"blocks_held"`
}

// Snapshot describes a snapshot.
type Snapshot struct {
	Name         Text      `json:"name"`
	Time         time.Time `json:"time"`
	Inodes       int64     `json:"inodes"`
	LogicalBytes int64     `json:"logical_bytes"`
	// OwnBytes is the stored data that deleting the snapshot would free.
	OwnBytes int64 `json:"own_bytes"`
	// Kind is "manual", "scheduled" or "copy". An older daemon has only manual snapshots, and leaves it out.
	Kind string `json:"kind,omitempty"`
}

// SnapshotList holds the snapshots of a volume, the oldest first.
type SnapshotList struct {
	Snapshots []Snapshot `json:"snapshots,omitempty"`
}

// Restored is the result of RestoreSnapshot.
type Restored struct {
	// Undo is a new snapshot of the state before the restore.
	Undo Snapshot `json:"undo"`
	// UndoLoss names the files of that snapshot that lack accepted writes. It is empty if there are none.
	UndoLoss Text `json:"undo_loss"`
}

// CheckReport is the result of Check.
type CheckReport struct {
	Inodes        int64  `json:"inodes"`
	Blocks        int64  `json:"blocks"`
	StoredBytes   int64  `json:"stored_bytes"`
	LogProblems   []Text `json:"log_problems,omitempty"`
	IndexProblems []Text `json:"index_problems,omitempty"`
	// SetAside has a note on each segment that recovery could not explain and has set aside. These are not problems.
	SetAside []Text        `json:"set_aside,omitempty"`
	Damaged  []DamagedFile `json:"damaged_files,omitempty"`
}

// DamagedFile describes a file with blocks that cannot be read.
type DamagedFile struct {
	Ino uint64 `json:"inode"`
	// Paths are relative to the volume's root. A deleted file has none.
	Paths []Text  `json:"paths,omitempty"`
	Lost  []Range `json:"ranges,omitempty"`
	Cause Text    `json:"cause"`
}

// Range is a range of bytes in a file.
type Range struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

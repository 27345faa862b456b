package api

import "time"

// State is the state of a daemon, as clients see it.
type State string

// The states. A client treats one that it does not know like Restoring.
const (
	Serving State = "serving"
	// Restoring daemons have unmounted to restore a snapshot, and will mount again.
	Restoring State = "restoring"
	// Finishing daemons have been unmounted, and are closing their store.
	Finishing State = "finishing"
)

// Status describes a daemon. Producing it never waits for the store.
type Status struct {
	State      State `json:"state"`
	PID        int   `json:"pid"`
	Mountpoint Text  `json:"mountpoint"`
	Store      Text  `json:"store"`
	// Log says where the daemon log goes.
	Log Text `json:"log"`
	// Metrics is the URL of the metrics, or empty.
	Metrics string `json:"metrics"`
	// Options are the comma-separated lists of mount options that the daemon was started with.
	Options []Text `json:"options,omitempty"`
	// ReadOnly is set if the store was opened read-only.
	ReadOnly bool   `json:"read_only"`
	Codec    string `json:"codec"`
	Level    int    `json:"level"`
	// SelfService is set if the mount has that option.
	SelfService bool `json:"self_service,omitempty"`
	// Restarts are counted since the mount was made.
	Restarts Restarts `json:"restarts,omitempty"`
	// SupervisorPID is zero if the daemon has no supervisor, or has lost it.
	SupervisorPID int `json:"supervisor_pid,omitempty"`
	// Program is the path that the mount was started from, and that a restart runs.
	Program Text `json:"program,omitempty"`
	// Replaceable is set for a while after the daemon or its supervisor has died, until the next Restart. Whoever killed it
	// may expect to mount again.
	Replaceable bool `json:"replaceable,omitempty"`

	// The fields below are zero unless the daemon is Serving.

	// Device is the st_dev of the mount.
	Device uint64 `json:"device"`
	// MountedReadOnly is like ReadOnly, but is also set after a remount with ro.
	MountedReadOnly bool `json:"mounted_read_only"`
	// Failure says why the volume has turned read-only by itself, or is empty.
	Failure Text `json:"failure"`
	// Loss names the files that lack accepted writes, or is empty.
	Loss     Text     `json:"loss"`
	Usage    Usage    `json:"usage"`
	Activity Activity `json:"activity"`
	Engine   Engine   `json:"engine"`
	MaxSize  MaxSize  `json:"max_size"`
	Schedule Schedule `json:"schedule"`
	// Key is also nil for a plain store.
	Key *MasterKey `json:"master_key,omitempty"`
	// Scrub is also nil for an older daemon.
	Scrub *ScrubStatus `json:"scrub,omitempty"`
	// Health is also nil for an older daemon.
	Health *Health `json:"health,omitempty"`
}

// Usage holds the sizes of a volume as of its last commit.
type Usage struct {
	Inodes       int64 `json:"inodes"`
	Snapshots    int   `json:"snapshots"`
	BlockSize    int   `json:"block_size"`
	LogicalBytes int64 `json:"logical_bytes"`
	StoredBytes  int64 `json:"stored_bytes"`
	DiskBytes    int64 `json:"disk_bytes"`
	ReserveBytes int64 `json:"reserve_bytes"`
	FreeBytes    int64 `json:"free_bytes"`
	// HeldBytes is the dead space that cannot be freed yet because a Hold keeps it.
	HeldBytes int64 `json:"held_bytes"`
}

// Activity holds counters since the volume was opened, and the present use of the write buffer.
type Activity struct {
	BytesWritten  int64 `json:"written_bytes"`
	BytesRead     int64 `json:"read_bytes"`
	BytesLost     int64 `json:"lost_bytes"`
	Commits       int64 `json:"commits"`
	BufferedBytes int64 `json:"buffer_used_bytes"`
	BufferBytes   int64 `json:"buffer_size_bytes"`
	BytesMoved    int64 `json:"cleaner_moved_bytes"`
	BytesRemoved  int64 `json:"cleaner_removed_bytes"`
	// PendingFiles is about how many files delta=auto and dedup=auto have yet to look at. PendingProblem says why they
	// are waiting, or is empty.
	PendingFiles   int64 `json:"pending_files"`
	PendingProblem Text  `json:"pending_problem"`
}

// Engine says where blocks are compressed, and how many have been.
type Engine struct {
	OnGPU   bool `json:"on_gpu"`
	GPUName Text `json:"gpu_name"`
	// Problem says why no GPU is in use. It is empty for a mount with engine=cpu.
	Problem Text `json:"gpu_problem"`
	// NeedsRemount is set if this daemon can never use the GPU again.
	NeedsRemount bool `json:"needs_remount"`
	// Fallbacks counts the batches that failed on the GPU and were redone on the CPU.
	Fallbacks int64       `json:"fallbacks"`
	CPU       BlockCounts `json:"cpu"`
	GPU       BlockCounts `json:"gpu"`
	Device    GPUCounters `json:"device"`
}

// BlockCounts counts the blocks that the CPU or the GPU has processed.
type BlockCounts struct {
	Compressed   int64 `json:"blocks_compressed"`
	Decompressed int64 `json:"blocks_decompressed"`
}

// GPUCounters counts the work of the GPU.
type GPUCounters struct {
	Batches             int64 `json:"batches"`
	TransfersToDevice   int64 `json:"transfers_to_device"`
	BytesToDevice       int64 `json:"bytes_to_device"`
	TransfersFromDevice int64 `json:"transfers_from_device"`
	BytesFromDevice     int64 `json:"bytes_from_device"`
	BuffersAllocated    int64 `json:"buffers_allocated"`
	BuffersReused       int64 `json:"buffers_reused"`
	EventsCreated       int64 `json:"events_created"`
	EventsReused        int64 `json:"events_reused"`
	DeviceBytes         int64 `json:"device_bytes"`
	// KernelTime is summed over batches, which may overlap.
	KernelTime time.Duration `json:"kernel_nanoseconds"`
}

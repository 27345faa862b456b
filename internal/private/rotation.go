package private

import "github.com/gpufs/gpufs/internal/jobs/rotate"

// KeyStatus describes a store's master key and its rotation.
type KeyStatus = rotate.Status

// Rotation has the operations that replace the master key of an encrypted store.
type Rotation interface {
	// RotateKey makes a new master key the current one, and reports whether it did. If a rotation is unfinished, that one usually
	// goes on instead. The work is done in the background.
	RotateKey() (began bool, err error)
	// KeyStatus never waits for the store.
	KeyStatus() KeyStatus
}

package private

import (
	"github.com/gpufs/gpufs/internal/jobs"
	"github.com/gpufs/gpufs/internal/jobs/delta"
	"github.com/gpufs/gpufs/internal/vfs"
)

type (
	// User is somebody without privileges, on whose behalf a job runs.
	User = vfs.User
	// UserOutcome is what such a job did.
	UserOutcome = jobs.UserOutcome
	// Progress is told how much of a job's work is done.
	Progress = jobs.Progress
)

// ErrUnreadableBase is the error of DeltaFor if the user may not read the base.
var ErrUnreadableBase = delta.ErrUnreadableBase

package api

// RestartCause says why a mount got a new daemon.
type RestartCause string

// The causes. They are labels of a metric, so they never change.
const (
	// RestartRequested is gpufs restart, or anything that runs it.
	RestartRequested RestartCause = "requested"
	// RestartCrash is a daemon that was killed, or that panicked.
	RestartCrash RestartCause = "crash"
	// RestartGPU is a daemon whose CUDA context had become unusable.
	RestartGPU RestartCause = "gpu"
)

// Restarts counts the new daemons of a mount by their cause. A cause that has not occurred may be missing.
type Restarts map[RestartCause]int64

// Package daemon is the process that serves one mount. It opens the store, the engine and the volume, mounts the volume,
// answers control commands, and closes everything in order. It owns the daemon's state, its options and the daemon log.
//
// Each daemon is the child of a supervisor (supervise.go, and package supervisor). The first one makes the mount (start.go). A
// later one takes it over (adopt.go), from a daemon that has crashed or has handed it over (restart.go).
//
// # States
//
//	                        handingOver
//	                           ▲   │
//	                           │   ▼
//	starting ──▶ mounting ──▶ serving ──▶ finishing
//	    │                      ▲   │          ▲
//	    ▼                      │   ▼          │
//	cancelled                restoring ───────┘
//
// state.go says what each state allows. A start that fails ends the process from whichever state it is in. A daemon that
// takes a mount over skips mounting, and one that has handed it over exits from handingOver.
//
// # Goroutines
//
// The goroutine of run is the only one that replaces or closes the volume, the FUSE server and the mount, once the start has
// finished. Each control command has a goroutine of its own. It may use those three only between lifecycle.acquire and
// lifecycle.release, which is possible only while the daemon is serving. A restore, a hand-over and the final close wait until no
// command is using them. The final close first cancels the commands' contexts, so it never waits for a client.
//
// # Locks
//
// lifecycle.mu and logSink.mu are leaves. contentsCache has a semaphore that is held during a scan of the index.
//
// # Mount flags
//
// A remount changes the flags in the kernel, so the options only say how the daemon started. The mount table is the truth:
// code that mounts again, or decides whether the volume may change, reads the flags there (flags.go).
package daemon

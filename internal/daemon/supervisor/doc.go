// Package supervisor is the small process that stays for as long as a mount does, while the daemons that serve the mount come
// and go. It also has the daemon's end of the link between the two.
//
// The supervisor holds named descriptors, such as the FUSE device and the store's lock, and one opaque state. It gives both to
// each daemon that it starts, and understands neither. After a crash it starts the very same binary again. For a restart it
// starts the binary that is installed now, and afterwards becomes that binary itself, under the same pid.
//
// # A restart
//
//	old daemon          supervisor           new daemon
//	restart    ──────▶  start (standby) ──▶  checks all that it can, while the old one serves
//	           ◀──────  hand-over       ◀──  prepared
//	commits, stops serving, and closes the store
//	released   ──────▶  proceed         ──▶  opens the store, and adopts the mount
//	           ◀──────  outcome         ◀──  serving
//	tells its client, and exits
//
// Until the old daemon has released the mount, a failure only ends the new one. After that, a refusal starts the old binary again.
// A crash starts the new one again, since the new daemon answers requests before it says serving.
//
// # Versions
//
// The two ends of a link may be of different releases, and so may the supervisor before and after it replaces itself. So
// the types in message.go and reexec.go only ever gain keys and kinds, and the receiver ignores those that it does not know.
//
// # Goroutines
//
// The goroutine of Run owns all of the supervisor's state. Others only block, and send it events. No timer runs while a
// daemon is serving, except before Linux 6.9 (death.go).
package supervisor

// Package control carries commands from clients to a daemon. It owns the control socket: its name, the permission checks
// and the framing. Package api defines the messages, and docs/protocol.md specifies the whole protocol.
//
// Each daemon listens on an abstract Unix socket. The socket's name says which mount and store the daemon serves, and ends
// in a random word so that no other process can take the name first. Any process can see such a name or imitate one. So
// both ends check the other's user id, and the daemon also checks that the client can see the mount (access.go).
// Users other than root and the daemon's own get only a few commands (users.go).
//
// A connection carries one command. The command's context ends when the client disconnects, which is how a client cancels
// it. A client never waits without limit for a daemon that is stopped (conn.go).
//
// Server.running lets a daemon wait for its last replies before it exits. Call.mu keeps replies whole, and is taken second.
package control

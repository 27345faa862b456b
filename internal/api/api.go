// Package api defines the messages of the control protocol, which docs/protocol.md specifies. It holds no state and
// imports no other package of gpufs, so that a change inside the daemon cannot change the protocol by accident.
//
// Within a version, a JSON key, a command or an error code may be added, but never removed or given another meaning.
//
// To add a command:
//  1. Declare it in commands.go, with a type for its arguments and one for its result.
//  2. Register its handler in internal/daemon/commands.go.
//  3. Describe it in docs/protocol.md.
//
// Clients then call it with control.Do. A daemon that is too old for it answers with CodeUnknownCommand.
package api

import "encoding/json"

// Version is the version of the protocol that this package defines.
const Version = 1

// MaxLineBytes is the max length of a line that a client sends, including its newline.
const MaxLineBytes = 16 << 20

// MaxUserBytes is the most that a client who is no administrator may send on one connection.
const MaxUserBytes = 1 << 20

// Request is the first line that a client sends. A connection carries one request.
type Request struct {
	Version int    `json:"version"`
	Command string `json:"command"`
	// Args holds the command's arguments. It may be left out if they all have their default values.
	Args json.RawMessage `json:"args,omitempty"`
	// Ticket proves that a client in another mount namespace can see the mount.
	Ticket string `json:"ticket,omitempty"`
}

// Update is a line that a client sends while its command runs. Each update replaces the one before it.
type Update struct {
	// KeepSegments lists the segments that a Hold must still keep. An empty list keeps none.
	KeepSegments []uint64 `json:"keep_segments"`
}

// ReplyType says which fields of a Reply are set.
type ReplyType string

// The types of replies. A client skips a reply whose type it does not know.
const (
	// Accepted says that the command has started.
	Accepted ReplyType = "accepted"
	// Progress may come any number of times.
	Progress ReplyType = "progress"
	// Holding says that a Hold is in effect.
	Holding ReplyType = "holding"
	// Part has a piece of a long result in Result. The last piece is in Succeeded.
	Part ReplyType = "part"
	// Succeeded is the last reply of a command that worked.
	Succeeded ReplyType = "result"
	// Failed is the last reply of a command that failed or was refused.
	Failed ReplyType = "error"
)

// Reply is a line that the daemon sends.
type Reply struct {
	Type ReplyType `json:"type"`
	// Done and Total measure progress. A Total of zero means that the total is not known.
	Done  int64 `json:"done,omitempty"`
	Total int64 `json:"total,omitempty"`

	Result json.RawMessage `json:"result,omitempty"`
	Error  *Error          `json:"error,omitempty"`
	// Status describes the daemon as of the end of the command. It is in the last reply of each accepted command.
	Status *Status `json:"status,omitempty"`
}

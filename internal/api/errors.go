package api

import (
	"errors"
	"fmt"
	"strings"
)

// Code identifies the kind of an error for programs. Messages are for people, and may change.
type Code string

// The error codes. A client treats one that it does not know like CodeFailed.
const (
	CodeUnsupportedVersion Code = "unsupported-version"
	CodeUnknownCommand     Code = "unknown-command"
	// CodeBadRequest means that a line is malformed or too long, lacks a required key, or has an unknown key or a value of
	// the wrong type.
	CodeBadRequest Code = "bad-request"
	// CodeWrongUser means that the client is neither root nor the daemon's user, and that other users may not run the command.
	CodeWrongUser Code = "wrong-user"
	// CodeTicketNeeded means that the client has not proved that it can see the mount.
	CodeTicketNeeded Code = "ticket-needed"
	// CodeSubtreeOnly means that the client sees only a part of the volume, and the command is for all of it.
	CodeSubtreeOnly Code = "subtree-only"
	// CodeNotServing means that the daemon was not in the state Serving, or left it during the command.
	CodeNotServing Code = "not-serving"
	// CodeRestarting means that the daemon is handing the mount over, and that the client should send the command again.
	CodeRestarting Code = "restarting"
	// CodeNeedsMount means that only a new mount can do what a restart was asked to.
	CodeNeedsMount Code = "needs-mount"
	CodeReadOnly   Code = "read-only"
	// CodeBusy means that a restore or a restart found the mount, or the daemon, in use, or that a user has too many commands.
	CodeBusy    Code = "busy"
	CodeNoSpace Code = "no-space"
	// CodeDataLost means that the daemon has closed its store, and that some file lacks accepted writes.
	CodeDataLost Code = "data-lost"
	// CodeFailed is for every other failure.
	CodeFailed Code = "failed"
)

// Error is the failure or the refusal of a command.
type Error struct {
	Code Code `json:"code"`
	// Messages has one message for each cause. A message contains a newline only if a file name in it does.
	Messages []Text `json:"messages"`
	// Versions lists the versions that the daemon speaks. It comes with CodeUnsupportedVersion.
	Versions []int `json:"versions,omitempty"`
	// State comes with CodeTicketNeeded, because a daemon without a mount cannot issue tickets.
	State State `json:"state,omitempty"`
}

// Errorf returns an Error with one message.
func Errorf(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Messages: []Text{Text(fmt.Sprintf(format, args...))}}
}

func (e *Error) Error() string { return strings.Join(Strings(e.Messages), "\n") }

// Unwrap returns an error for each message, so that an Error prints like the result of errors.Join.
func (e *Error) Unwrap() []error {
	causes := make([]error, len(e.Messages))
	for i, message := range e.Messages {
		causes[i] = errors.New(string(message))
	}
	return causes
}

// CodeOf returns the code of the first Error that err wraps, or "" if it wraps none.
func CodeOf(err error) Code {
	if failure, ok := errors.AsType[*Error](err); ok {
		return failure.Code
	}
	return ""
}

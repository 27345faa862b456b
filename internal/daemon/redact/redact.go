// Package redact keeps names, attributes and contents out of the log of an encrypted mount, since that log is stored in clear.
//
// The rest of gpufs follows one convention: an error that includes a name, an attribute or a record's key formats it with %q.
// Everything else is hidden unless this package knows it to be safe, so a new attribute of a log line leaks nothing.
package redact

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"slices"
	"strings"

	"github.com/gpufs/gpufs/internal/text/errorlines"
)

// hidden stands in for whatever is left out.
const hidden = "[hidden]"

// Text hides everything from the first double quote to the last. It does not pair the quotes, because one stray quote, as in
// the path of a store, would then show every name that follows it.
func Text(text string) string {
	first, last := strings.IndexByte(text, '"'), strings.LastIndexByte(text, '"')
	switch {
	case first < 0:
		return text
	case first == last:
		return text[:first] + hidden
	}
	return text[:first] + hidden + text[last+1:]
}

// Error applies Text to each of the errors that were joined in err, which may be nil. The result does not wrap err.
func Error(err error) error {
	if err == nil || !strings.Contains(err.Error(), `"`) {
		return err
	}
	var parts []error
	for _, line := range errorlines.Split(err) {
		parts = append(parts, errors.New(Text(line)))
	}
	return errors.Join(parts...)
}

// publicKeys are the attributes whose text describes gpufs and its surroundings, or is an error's message.
var publicKeys = []string{"error", "cause", "reason", "last", "store", "backup", "mountpoint", "signal", "freed", "gpu"}

func attribute(a slog.Attr) slog.Attr {
	value := a.Value.Resolve()
	switch value.Kind() {
	case slog.KindBool, slog.KindDuration, slog.KindFloat64, slog.KindInt64, slog.KindUint64, slog.KindTime:
		return a
	default:
	}
	_, isRuntimeError := value.Any().(runtime.Error)
	switch {
	case a.Key == "stack":
		return slog.String(a.Key, Trace(value.String()))
	case isRuntimeError || slices.Contains(publicKeys, a.Key):
		return slog.String(a.Key, Text(value.String()))
	}
	return slog.String(a.Key, hidden)
}

type handler struct {
	slog.Handler
	isOn func() bool
}

// NewHandler returns a handler that passes records on to next, and redacts them whenever isOn returns true.
func NewHandler(next slog.Handler, isOn func() bool) slog.Handler { return handler{next, isOn} }

func (h handler) Handle(ctx context.Context, record slog.Record) error {
	if !h.isOn() {
		return h.Handler.Handle(ctx, record)
	}
	redacted := slog.NewRecord(record.Time, record.Level, Text(record.Message), record.PC)
	for a := range record.Attrs {
		redacted.AddAttrs(attribute(a))
	}
	return h.Handler.Handle(ctx, redacted)
}

// WithAttrs always redacts, because the new handler may still be in use when isOn changes.
func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	redacted := make([]slog.Attr, len(attrs))
	for i, a := range attrs {
		redacted[i] = attribute(a)
	}
	return handler{h.Handler.WithAttrs(redacted), h.isOn}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.Handler.WithGroup(name), h.isOn}
}

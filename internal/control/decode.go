package control

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/text/spelling"
)

// The functions in this file decode what a client sends. They return an *api.Error for input that breaks the protocol, and
// any other error if the connection has ended.

// readLine reads a line of at most api.MaxLineBytes.
func readLine(in *bufio.Reader) ([]byte, error) {
	var line []byte
	for {
		part, err := in.ReadSlice('\n')
		line = append(line, part...)
		if len(line) > api.MaxLineBytes {
			return nil, api.Errorf(api.CodeBadRequest, "the line is longer than %d bytes", api.MaxLineBytes)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return line, err
		}
	}
}

// readRequest checks the version before anything else, because another version may have other keys.
func readRequest(in *bufio.Reader) (api.Request, error) {
	line, err := readLine(in)
	if err != nil {
		return api.Request{}, err
	}
	var members map[string]json.RawMessage
	var version *int
	if json.Unmarshal(line, &members) != nil || json.Unmarshal(members["version"], &version) != nil || version == nil {
		return api.Request{}, api.Errorf(api.CodeBadRequest, `a request must be one line with a JSON object, whose "version" is an integer`)
	}
	if *version != api.Version {
		refusal := api.Errorf(api.CodeUnsupportedVersion, "the daemon speaks version %d of the control protocol, not version %d; "+
			"use the gpufs that made the mount, or unmount with that one and mount again with this one", api.Version, *version)
		refusal.Versions = []int{api.Version}
		return api.Request{}, refusal
	}
	request, err := decodeStrictly[api.Request]("request", line)
	if err == nil && request.Command == "" {
		return request, api.Errorf(api.CodeBadRequest, `a request must have a "command"`)
	}
	return request, err
}

func readUpdate(in *bufio.Reader) (api.Update, error) {
	line, err := readLine(in)
	if err != nil {
		return api.Update{}, err
	}
	update, err := decodeStrictly[api.Update]("update", line)
	if err == nil && update.KeepSegments == nil {
		// Taking a missing list for an empty one would release every segment.
		return update, api.Errorf(api.CodeBadRequest, `an update must have the list "keep_segments"`)
	}
	return update, err
}

func decodeArgs[Args any](request api.Request) (args Args, err error) {
	if len(request.Args) == 0 {
		return args, nil
	}
	return decodeStrictly[Args]("arguments", request.Args)
}

// decodeStrictly decodes an object into a struct, and refuses unknown keys. Ignoring an argument that a newer client relies
// on, such as a dry run, could do harm. It decodes each member by itself, because package json matches keys without regard
// to case, and words its errors in terms of Go types.
func decodeStrictly[T any](what string, data []byte) (value T, err error) {
	var members map[string]json.RawMessage
	if json.Unmarshal(data, &members) != nil {
		return value, api.Errorf(api.CodeBadRequest, "the %s must be one JSON object", what)
	}
	fields := map[string]reflect.Value{}
	for field, fieldValue := range reflect.ValueOf(&value).Elem().Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		fields[key] = fieldValue
	}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		field, known := fields[key]
		if !known {
			return value, api.Errorf(api.CodeBadRequest, "%.100q is not a key of the %s; %s", key, what, adviceFor(key, maps.Keys(fields)))
		}
		if json.Unmarshal(members[key], field.Addr().Interface()) != nil {
			return value, api.Errorf(api.CodeBadRequest, "%q in the %s must be %s", key, what, describeType(field.Type()))
		}
	}
	return value, nil
}

// adviceFor returns the cure for a word that the daemon does not know. The word is either misspelt, or from a newer client.
func adviceFor(word string, known iter.Seq[string]) string {
	if nearest := spelling.Nearest(word[:min(len(word), 100)], slices.Sorted(known)...); nearest != "" {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return "check the spelling, or, if the client is newer than the daemon, run gpufs restart or mount again"
}

// describeType names the JSON values that decode into a type.
func describeType(t reflect.Type) string {
	switch {
	case t == reflect.TypeFor[api.Text]():
		return `a string of valid Unicode without U+FFFD, or else {"base64": "..."}`
	case t.Kind() == reflect.Slice:
		return "a list, with each element " + describeType(t.Elem())
	case t.Kind() == reflect.String:
		return "a string"
	case t.Kind() == reflect.Bool:
		return "true or false"
	case reflect.Zero(t).CanUint():
		return "an integer that is not negative"
	case reflect.Zero(t).CanInt():
		return "an integer"
	}
	return "a value of the type that the protocol specifies"
}

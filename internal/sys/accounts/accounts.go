// Package accounts translates between the names and the ids of users and groups.
//
// A binary that is built without cgo can read only /etc/passwd and /etc/group. A shared server often has its accounts in LDAP
// or SSSD instead, so this package asks getent(1), and falls back on those files where that is missing.
package accounts

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Database is the list of users or of groups.
type Database struct {
	name, noun string
	// readFile looks up a name, or an id if the key is a number, in the database's file.
	readFile func(key string, isID bool) (name, id string)
}

// The two databases.
var (
	Users  = Database{"passwd", "user", readPasswdFile}
	Groups = Database{"group", "group", readGroupFile}
)

// lookupTimeout limits the wait for a directory server that does not answer.
const lookupTimeout = 10 * time.Second

type account struct {
	name string
	id   uint32
}

// ID returns the id for a name or a number. A number needs no account, since a container's users have none on the host.
func (d Database) ID(ctx context.Context, text string) (uint32, error) {
	if id, ok := parseID(text); ok {
		return id, nil
	}
	if strings.Trim(text, "-0123456789") == "" {
		return 0, fmt.Errorf("%q is not a %s; use a name, or an id from 0 to %d", text, d.noun, uint32(math.MaxUint32-1))
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	if found := d.lookUp(ctx, []string{text}); len(found) > 0 {
		return found[0].id, nil
	}
	return 0, fmt.Errorf("there is no %s named %q; check the name with getent %s, or use a numeric id", d.noun, text, d.name)
}

// Names returns the names of those ids that have one.
func (d Database) Names(ctx context.Context, ids []uint32) map[uint32]string {
	const idsPerCall = 2000
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	names := map[uint32]string{}
	for some := range slices.Chunk(ids, idsPerCall) {
		keys := make([]string, len(some))
		for i, id := range some {
			keys[i] = strconv.FormatUint(uint64(id), 10)
		}
		for _, found := range d.lookUp(ctx, keys) {
			names[found.id] = found.name
		}
	}
	return names
}

// lookUp leaves out the keys that it cannot find.
func (d Database) lookUp(ctx context.Context, keys []string) (found []account) {
	// The other errors are of no use: getent exits with 2 if any key is missing, and prints the rest.
	output, err := exec.CommandContext(ctx, "getent", append([]string{"--", d.name}, keys...)...).Output()
	if failure, ran := errors.AsType[*exec.ExitError](err); err == nil || ran && failure.ExitCode() == 2 {
		return parseEntries(string(output))
	}
	for _, key := range keys {
		_, isID := parseID(key)
		name, number := d.readFile(key, isID)
		if id, ok := parseID(number); ok {
			found = append(found, account{name, id})
		}
	}
	return found
}

// parseEntries parses lines of passwd(5) or group(5), which both start with NAME:PASSWORD:ID.
func parseEntries(text string) (found []account) {
	for line := range strings.Lines(text) {
		fields := strings.SplitN(line, ":", 4)
		if len(fields) < 4 {
			continue
		}
		if id, ok := parseID(fields[2]); ok {
			found = append(found, account{fields[0], id})
		}
	}
	return found
}

// parseID refuses the highest number, which stands for no id in chown(2).
func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && id != math.MaxUint32
}

func readPasswdFile(key string, isID bool) (name, id string) {
	find := user.Lookup
	if isID {
		find = user.LookupId
	}
	if found, err := find(key); err == nil {
		return found.Username, found.Uid
	}
	return "", ""
}

func readGroupFile(key string, isID bool) (name, id string) {
	find := user.LookupGroup
	if isID {
		find = user.LookupGroupId
	}
	if found, err := find(key); err == nil {
		return found.Name, found.Gid
	}
	return "", ""
}

// Package quotas sets and lists quotas, and translates between the names that people use and the ids that the daemon uses.
// It holds no state.
package quotas

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/cli/notice"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/daemon/toapi"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/keysource"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/sys/accounts"
	"github.com/gpufs/gpufs/internal/text/usage"
	"github.com/gpufs/gpufs/volume"
)

var databases = map[api.QuotaKind]accounts.Database{api.UserQuota: accounts.Users, api.GroupQuota: accounts.Groups}

// Subject is what a quota belongs to, as the user has named it.
type Subject struct {
	Kind api.QuotaKind
	// Path is the directory, or the mountpoint for a user or a group. Account is the name or the id of that user or group.
	Path, Account string
}

// Named is a quota with the name of its user or group, or with its directory's path. An account without a name has its id there.
type Named struct {
	api.Quota
	Name string
}

// Set changes a quota's limits, which are given as in api.QuotaArgs. It returns the quota as it was, and as it is now.
func Set(ctx context.Context, subject Subject, bytes, files *int64) (before, after Named, err error) {
	var id uint64
	if database, isAccount := databases[subject.Kind]; isAccount {
		number, err := database.ID(ctx, subject.Account)
		if err != nil {
			return before, after, usage.Mark(err)
		}
		id = uint64(number)
	}
	file, err := target.Locate(subject.Path)
	if err != nil {
		return before, after, err
	}
	t, err := file.Target()
	if err != nil {
		return before, after, err
	}
	if err := subject.check(file, t); err != nil {
		return before, after, err
	}
	if subject.Kind == api.DirectoryQuota {
		id = uint64(file.Ino)
		defer notice.IfSlow("the files in " + file.Path + " to be counted; that goes on if you interrupt this")()
	}
	changed, _, err := target.Do(ctx, t.Daemon, api.SetQuota, api.QuotaArgs{Kind: subject.Kind, ID: &id, Bytes: bytes, Files: files}, nil)
	if err != nil {
		return before, after, err
	}
	after = withNames(ctx, []api.Quota{changed.After}, file.Path)[0]
	return Named{changed.Before, after.Name}, after, nil
}

func (s Subject) check(file target.File, t target.Target) error {
	if s.Kind != api.DirectoryQuota && file.Ino != volume.Root {
		return fmt.Errorf("the quota of a %s covers the whole mount, and not only %s; name the mountpoint %s, or leave out --%[1]s to limit a directory",
			s.Kind, file.Path, t.Mountpoint())
	}
	if file.Ino.InSnapshot() {
		return target.InSnapshotError(file.Path)
	}
	if info, err := os.Stat(file.Path); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a directory; only a directory, a user or a group can have a quota", file.Path)
	}
	return t.CheckWritable()
}

// List returns the quotas of a mount or a store that the caller may see: users, groups and directories, each sorted by name.
func List(ctx context.Context, name string, key keysource.Source) ([]Named, error) {
	t, err := target.FindForAnyUser(name)
	if err != nil {
		return nil, err
	}
	var list api.QuotaList
	top := ""
	if t.Daemon != nil {
		top = t.Mountpoint()
		list, _, err = target.Do(ctx, t.Daemon, api.ListQuotas, api.None{}, nil)
	} else {
		t.Key = key
		err = t.WithVolume(false, func(v *volume.Volume) (err error) {
			list, err = listStored(private.VolumeOf(v), name)
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	named := withNames(ctx, list.Quotas, top)
	// The kinds are in reverse alphabetical order.
	slices.SortStableFunc(named, func(a, b Named) int { return cmp.Or(cmp.Compare(b.Kind, a.Kind), strings.Compare(a.Name, b.Name)) })
	return named, nil
}

func listStored(v private.Volume, store string) (api.QuotaList, error) {
	if !v.Features().Has(features.Quotas) {
		return api.QuotaList{}, features.Missing(features.Quotas, store)
	}
	all, err := v.ListQuotas()
	if err != nil {
		return api.QuotaList{}, err
	}
	return toapi.QuotaList(v, all)
}

// withNames takes the paths of directories as relative to top.
func withNames(ctx context.Context, quotas []api.Quota, top string) []Named {
	ids := map[api.QuotaKind][]uint32{}
	for _, q := range quotas {
		ids[q.Kind] = append(ids[q.Kind], uint32(q.ID))
	}
	names := map[api.QuotaKind]map[uint32]string{}
	for kind, database := range databases {
		names[kind] = database.Names(ctx, ids[kind])
	}
	named := make([]Named, len(quotas))
	for i, q := range quotas {
		id := strconv.FormatUint(q.ID, 10)
		named[i] = Named{q, cmp.Or(names[q.Kind][uint32(q.ID)], id)}
		if q.Kind == api.DirectoryQuota {
			named[i].Name = filepath.Join(top, string(q.Path))
		}
	}
	return named
}

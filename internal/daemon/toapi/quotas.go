package toapi

import (
	"github.com/gpufs/gpufs/internal/api"
	"github.com/gpufs/gpufs/internal/private"
	"github.com/gpufs/gpufs/internal/quota"
)

// QuotaKinds has the protocol's name for each kind of quota.
var QuotaKinds = [quota.Kinds]api.QuotaKind{quota.User: api.UserQuota, quota.Group: api.GroupQuota, quota.Directory: api.DirectoryQuota}

// Quota converts a quota, without its path.
func Quota(s quota.Status) api.Quota {
	limit := func(value int64) *int64 {
		if value == quota.NoLimit {
			return nil
		}
		return &value
	}
	return api.Quota{
		Kind: QuotaKinds[s.Kind], ID: s.ID, UsedBytes: s.Used.Bytes, UsedFiles: s.Used.Files,
		LimitBytes: limit(s.Limit.Bytes), LimitFiles: limit(s.Limit.Files), Counting: s.Counting,
	}
}

// QuotaList converts quotas, and finds the paths of their directories. It leaves out a directory that was just deleted.
func QuotaList(v private.Quotas, quotas []quota.Status) (list api.QuotaList, err error) {
	var directories []private.Ino
	for _, s := range quotas {
		if s.Kind == quota.Directory {
			directories = append(directories, private.Ino(s.ID))
		}
	}
	paths, err := v.DirectoryPaths(directories)
	if err != nil {
		return list, err
	}
	for _, s := range quotas {
		q := Quota(s)
		if s.Kind == quota.Directory {
			q.Path = api.Text(paths[private.Ino(s.ID)])
		}
		if s.Kind != quota.Directory || q.Path != "" {
			list.Quotas = append(list.Quotas, q)
		}
	}
	return list, nil
}

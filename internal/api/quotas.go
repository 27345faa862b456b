package api

// The commands for quotas.
var (
	// SetQuota changes or removes the limits of one quota.
	SetQuota = Command[QuotaArgs, QuotaChanged]{Name: "set-quota", ChangesVolume: true}
	// ListQuotas gives administrators all quotas, and other users their own.
	ListQuotas = Command[None, QuotaList]{Name: "list-quotas", Repeatable: true, Users: AnyUser}
)

// QuotaKind says what a quota belongs to.
type QuotaKind string

// The kinds of quotas.
const (
	UserQuota      QuotaKind = "user"
	GroupQuota     QuotaKind = "group"
	DirectoryQuota QuotaKind = "directory"
)

// RemoveLimit is the value in QuotaArgs that removes a limit.
const RemoveLimit = -1

// QuotaArgs are the arguments of SetQuota.
type QuotaArgs struct {
	Kind QuotaKind `json:"kind,omitempty"`
	// ID is a uid, a gid or a directory's inode number. It is required, so that a client cannot limit root by mistake.
	ID *uint64 `json:"id,omitempty"`
	// A limit that is left out stays as it is.
	Bytes *int64 `json:"limit_bytes,omitempty"`
	Files *int64 `json:"limit_files,omitempty"`
}

// Quota is the usage and the limits of a user, a group or a directory.
type Quota struct {
	Kind QuotaKind `json:"kind"`
	ID   uint64    `json:"id"`
	// Path is a directory's path from the volume's root, which is itself ".". Only ListQuotas sets it.
	Path      Text  `json:"path,omitempty"`
	UsedBytes int64 `json:"used_bytes"`
	UsedFiles int64 `json:"used_files"`
	// A limit that is not set is nil.
	LimitBytes *int64 `json:"limit_bytes,omitempty"`
	LimitFiles *int64 `json:"limit_files,omitempty"`
	// Counting is set while existing files are still being counted, so that the usage may be too low.
	Counting bool `json:"counting,omitempty"`
}

// HasLimit reports whether either limit is set.
func (q Quota) HasLimit() bool { return q.LimitBytes != nil || q.LimitFiles != nil }

// QuotaChanged is the result of SetQuota.
type QuotaChanged struct {
	Before Quota `json:"before"`
	After  Quota `json:"after"`
}

// QuotaList holds users, then groups, then directories, each in the order of their ids.
type QuotaList struct {
	Quotas []Quota `json:"quotas,omitempty"`
}

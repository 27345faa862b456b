package private

import "github.com/gpufs/gpufs/internal/quota"

// Quotas has the operations on a volume's quotas. They check no permissions. All but QuotasOver fail if the store lacks the
// format feature quotas.
type Quotas interface {
	// SetQuota changes limits, and returns once they are durable. A quota that is left with neither limit is removed. Adding or
	// removing a directory's quota visits all the files below it. If the context ends first, that goes on in the background.
	SetQuota(key quota.Key, change quota.Change) error
	// Quota returns one quota. It has no limits if none is set.
	Quota(key quota.Key) (quota.Status, error)
	// ListQuotas returns the users and groups that have files or limits, and the directories that have limits, in order of kind
	// and id. On a writable volume it reads only memory.
	ListQuotas() ([]quota.Status, error)
	// QuotasOver returns the quotas of the directories that an inode lies in, from the innermost out. A directory's own comes first.
	QuotasOver(ino Ino) ([]quota.Status, error)
	// DirectoryPaths returns the paths of directories below the root, such as "a/b", or "." for the root. It leaves out those that
	// have been deleted, and lists each parent only once.
	DirectoryPaths(dirs []Ino) (map[Ino]string, error)
}

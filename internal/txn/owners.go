package txn

import (
	"github.com/gpufs/gpufs/index"
)

// Slot is a position in a file's block map.
type Slot struct {
	Ino    index.Ino
	Number int64
}

// OwnerCheck finds out whether blocks belong to one user alone. It caches what it reads, so it is exact only within one commit.
// It is not safe for concurrent use.
type OwnerCheck struct {
	reader index.Reader
	newest index.Snapshot
	uid    uint32
	// pages has nil for a page that a snapshot or another user has. Its keys have the numbers of pages.
	pages map[Slot]*index.MapPage
}

// CheckOwner returns a check of the last commit, with which a job can spare itself work that a later commit would refuse.
func (m *Manager) CheckOwner(uid uint32) *OwnerCheck {
	return &OwnerCheck{m.Index.Durable(), m.State().Snapshots.Newest(), uid, map[Slot]*index.MapPage{}}
}

// CheckOwner returns a check that sees all of this commit's changes to files.
func (e *Edit) CheckOwner(uid uint32) *OwnerCheck {
	return &OwnerCheck{e.reader, e.newestSnapshot, uid, map[Slot]*index.MapPage{}}
}

// Block returns a block's record as of this commit. A block that has been freed has no references.
func (e *Edit) Block(id index.BlockID) (index.Block, error) { return e.blocks.Find(id) }

// HasAlone reports whether some different slots account for all of a block's references, and are in live files of the user.
//
// A page that has moved to the history table and a delta each have a reference that no slot accounts for. A page that a snapshot
// still shares with the live tree has none of its own, and is known by its age.
func (c *OwnerCheck) HasAlone(id index.BlockID, references uint64, slots []Slot) (bool, error) {
	var found uint64
	for _, s := range slots {
		page, err := c.ownPage(Slot{s.Ino, s.Number / index.MapPageSize})
		if err != nil {
			return false, err
		}
		if page != nil && page[s.Number%index.MapPageSize] == id {
			found++
		}
	}
	return found == references, nil
}

func (c *OwnerCheck) ownPage(at Slot) (*index.MapPage, error) {
	const maxPages = 256
	if page, known := c.pages[at]; known {
		return page, nil
	}
	if len(c.pages) == maxPages {
		clear(c.pages)
	}
	inode, found, err := c.reader.Inode(at.Ino)
	if err != nil {
		return nil, err
	}
	inSnapshot, err := c.reader.MapPageIsIn(c.newest, at.Ino, at.Number)
	if err != nil {
		return nil, err
	}
	var page *index.MapPage
	if found && inode.UID == c.uid && !inSnapshot {
		page = new(index.MapPage)
		if err := c.reader.MapPage(at.Ino, at.Number, page); err != nil {
			return nil, err
		}
	}
	c.pages[at] = page
	return page, nil
}

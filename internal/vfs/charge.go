package vfs

import (
	"context"
	"errors"
	"syscall"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
	"github.com/gpufs/gpufs/internal/quota"
	"github.com/gpufs/gpufs/internal/txn"
)

// Each node remembers what the ledger has charged for it. The end of every change compares that with what the node has become, and
// charges the difference. So no change can forget to count, and one that fails is refunded.
//
// A change that can make a file larger first asks for the room, with one of the admit methods. Those charge at once if the limits
// allow it, so two changes cannot both take the last of a quota.

// charge is what the ledger has for one node.
type charge struct {
	owner quota.Owner
	// accounts are those of the owner. They are nil until the node is first changed.
	accounts quota.Accounts
	amount   quota.Amount
}

func ownerOf(inode *index.Inode) quota.Owner {
	owner, _ := txn.Charge(inode)
	return owner
}

// due returns what a locked node should be charged.
func (n *node) due() quota.Amount {
	if n.deleted {
		return quota.Amount{}
	}
	bytes := max(n.logicalBytes, 0) + n.allocatedBytes
	if n.allocatedBytes > 0 {
		// A write to the end of an empty block makes all of it data, while its other pages stay preallocated. The sum has those twice.
		bytes = min(bytes, max(n.inode.Size, blocksIn(n.allocatedEnd, pageSize)*pageSize))
	}
	return quota.Amount{Bytes: bytes, Files: 1}
}

// openCharge must come before the first change to a locked node. Until then, the ledger has the node as the index does.
func (fs *FS) openCharge(n *node) {
	if n.charge.accounts[quota.User] != nil {
		return
	}
	n.allocatedBytes, n.allocatedEnd = fs.allocations.extentOf(n.ino)
	owner := ownerOf(&n.inode)
	n.charge = charge{owner, fs.quotas.ledger.AccountsOf(owner), n.due()}
}

// isLimited reports whether a limit may apply to a node, which must not be locked.
func (fs *FS) isLimited(n *node) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	fs.openCharge(n)
	return n.charge.accounts.MayRefuse()
}

// recharge brings the ledger up to date with a locked node.
func (fs *FS) recharge(n *node) {
	ch, ledger := &n.charge, fs.quotas.ledger
	isDirectory := FileType(n.inode.Mode) == syscall.S_IFDIR
	if owner := ownerOf(&n.inode); owner != ch.owner {
		if isDirectory {
			ledger.Nest(uint64(n.ino), owner.Directory)
		}
		accounts := ledger.AccountsOf(owner)
		left, joined := ch.accounts.Without(accounts), accounts.Without(ch.accounts)
		// In this order, a quota around both directories never looks fuller than it is.
		left.Add(ch.amount.Negated())
		joined.Add(ch.amount)
		ch.owner, ch.accounts = owner, accounts
	}
	if due := n.due(); due != ch.amount {
		ch.accounts.Add(due.Plus(ch.amount.Negated()))
		ch.amount = due
	}
	if isDirectory && n.inode.Links == 0 {
		ledger.NoteDeleted(uint64(n.ino))
	}
}

// admitInode charges for an inode that is about to be created. Its node must get the result.
func (c change) admitInode(owner quota.Owner) (charge, error) {
	ch := charge{owner, c.quotas.ledger.AccountsOf(owner), quota.Amount{Files: 1}}
	if !ch.accounts.TryAdd(ch.amount) {
		return ch, errno.OverQuota
	}
	return ch, nil
}

// admitOwner moves a locked node's charge to the user and the group that it is about to get. Either may be nil.
func (c change) admitOwner(n *node, uid, gid *uint32) error {
	ch := &n.charge
	owner := ch.owner
	assign(&owner.UID, uid)
	assign(&owner.GID, gid)
	if owner == ch.owner {
		return nil
	}
	accounts := c.quotas.ledger.AccountsOf(owner)
	left, joined := ch.accounts.Without(accounts), accounts.Without(ch.accounts)
	if !joined.TryAdd(ch.amount) {
		return errno.OverQuota
	}
	left.Add(ch.amount.Negated())
	ch.owner, ch.accounts = owner, accounts
	return nil
}

// admitBytes charges for bytes that a locked node is about to gain.
func (c change) admitBytes(n *node, bytes int64) error {
	if bytes <= 0 {
		return nil
	}
	if !n.charge.accounts.TryAdd(quota.Amount{Bytes: bytes}) {
		return errno.OverQuota
	}
	n.charge.amount.Bytes += bytes
	return nil
}

// resizing returns the size that a change gives a block, from its number and the size that it has. It is called for each block of
// a span, in order.
type resizing func(number int64, size int) int

// admitBlocks charges for a change to the blocks in a span of a locked node.
func (c change) admitBlocks(n *node, s txn.Span, resize resizing) error {
	if !n.charge.accounts.MayRefuse() {
		return nil
	}
	bytes, err := c.growth(n, s, resize)
	if err != nil {
		return err
	}
	return c.admitBytes(n, bytes)
}

// growth returns how many bytes a change to a span of a locked node needs room for. Bytes that fallocate holds have their room.
func (fs *FS) growth(n *node, s txn.Span, resize resizing) (bytes int64, err error) {
	next := s.First
	count := func(size int) {
		start, resized := next*fs.blockSize, resize(next, size)
		bytes += int64(resized - size)
		if resized > size && n.allocatedBytes > 0 {
			bytes -= fs.allocations.bytesWithin(n.ino, start+int64(size), start+int64(resized))
		}
		next++
	}
	countHolesBelow := func(end int64) {
		for next < end {
			count(0)
		}
	}
	err = fs.visit(n, s, func(old content) error {
		countHolesBelow(old.number)
		count(old.size())
		return nil
	})
	countHolesBelow(s.End)
	return bytes, err
}

// checkRoom is for a change with a costly preparation. It fails if a limit would refuse the bytes that needed returns, which runs
// with the node locked. It charges nothing, so the change must still be admitted.
func (fs *FS) checkRoom(ctx context.Context, n *node, needed func() (int64, error)) error {
	if err := fs.txn.CheckWritable(); err != nil || n.ino.InSnapshot() {
		return errno.ReadOnly
	}
	return fs.retryAfterReclaim(ctx, func() error {
		n.mu.Lock()
		defer n.mu.Unlock()
		fs.openCharge(n)
		if !n.charge.accounts.MayRefuse() {
			return nil
		}
		bytes, err := needed()
		if err == nil && !n.charge.accounts.Allow(quota.Amount{Bytes: bytes}) {
			return errno.OverQuota
		}
		return err
	})
}

// retryAfterReclaim runs a change, and once more if a limit has refused it while deleted files were still being freed. A program that
// has deleted a large file can thus use its room at once.
func (fs *FS) retryAfterReclaim(ctx context.Context, try func() error) error {
	freed := fs.reclaim.finished.Load()
	err := try()
	if !errors.Is(err, errno.OverQuota) {
		return err
	}
	fs.mount.askIfDue(ctx)
	fs.departures.await(ctx)
	if _, waiting := fs.reclaim.first(); !waiting && freed == fs.reclaim.finished.Load() {
		return err
	}
	if err := fs.ReclaimDeleted(ctx); err != nil && ctx.Err() != nil {
		return err
	}
	return try()
}

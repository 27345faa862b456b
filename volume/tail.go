package volume

// A log that is synced after each line has its last block decoded and compressed again each time, which would take
// longer than the disk does. So that block is kept plain until it is full, or the file is closed.

// isGrowingTail needs the block's node locked.
func (b *block) isGrowingTail() bool {
	n, blockSize := b.node, cap(b.data)
	return n.syncedOften.Load() && len(b.data) < blockSize && b.number == n.inode.Size/int64(blockSize)
}

// finishTail seals the last block of a file that was written, since it is unlikely to grow now, so that it can join
// a batch. If that fails, the volume is full or stores nothing any more, and the block is sound as it is.
func (f *File) finishTail() {
	v, n := f.volume, f.node
	reopen := 0
	if f.smallSyncs.Load() > 1 && n.syncedOften.Swap(false) {
		reopen = 1
	}
	_ = v.withBuffers(reopen, false, func(buffers *spares) error {
		return v.changeNode(n.ino, 0, func(e *epoch, n *node) (err error) {
			last := (n.inode.Size - 1) / v.blockSize
			b := n.openBlock(last)
			if b == nil && reopen > 0 && n.inode.Size%v.blockSize != 0 {
				if b, err = e.open(n, last, buffers); err == nil {
					n.pending.unasked = true
				}
			}
			if b != nil {
				v.writeback.seal(b)
			}
			return err
		})
	})
}

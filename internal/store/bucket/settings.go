package bucket

// ReadSetting returns a small object that lies beside the superblock. If there is none, the error is fs.ErrNotExist.
func (b *Bucket) ReadSetting(name string) ([]byte, error) {
	content, _, err := b.get(name)
	return content, err
}

// WriteSetting replaces such an object, or the superblock. A writer that has lost the store is refused, since it must not
// change them under the next writer.
func (b *Bucket) WriteSetting(name string, content []byte) error {
	if err := b.lease.check(); err != nil {
		return err
	}
	if err := b.lease.confirm(); err != nil {
		return err
	}
	_, err := b.put(name, bodyOf(content), always)
	return err
}

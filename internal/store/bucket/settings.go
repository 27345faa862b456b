package bucket

import (
	"errors"
	"io/fs"
)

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

// SwapSetting is WriteSetting for an object whose loss would be the loss of the store. The write is conditional, so even a writer
// that stalls after it has confirmed its lease cannot undo a change that the next writer has made.
func (b *Bucket) SwapSetting(name string, content []byte) error {
	if err := b.lease.check(); err != nil {
		return err
	}
	when := ifAbsent
	if old, err := b.head(name); err == nil {
		when = condition(old.etag)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := b.lease.confirm(); err != nil {
		return err
	}
	_, err := b.swap(name, content, when)
	return err
}

package txn

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpufs/gpufs/blockstore"
	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/errno"
)

// Failure returns why the volume has become read-only, or nil.
func (m *Manager) Failure() error {
	if failure := m.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// Fail makes the volume read-only until it is opened again, and returns the first such failure. Nothing is retried:
// after a failed flush Linux may have dropped the dirty pages, and a second flush would then succeed without them.
func (m *Manager) Fail(cause error) error {
	cure := "repair or free the disk, and mount again"
	if errors.Is(cause, index.ErrDamaged) {
		cure = "unmount, and run gpufs fsck --repair"
	} else if m.Store.Remote {
		cure = "copy out what is not stored, and mount again"
	}
	m.failWith(fmt.Errorf("changes since the last commit cannot be stored: %w; %s", cause, cure))
	return m.Failure()
}

func (m *Manager) failWith(failure error) {
	if m.failure.CompareAndSwap(nil, &failure) {
		// A replay would be such a retry.
		m.Redo.Spoil(failure)
		m.logger.Error("the volume is now read-only", "error", failure)
		if m.hooks.Files != nil {
			m.hooks.Files.WakeWriters()
		}
	}
}

// CheckWritable returns errno.ReadOnly if the volume is read-only or has failed.
func (m *Manager) CheckWritable() error {
	if m.options.ReadOnly || m.Failure() != nil {
		return errno.ReadOnly
	}
	return nil
}

// Explain turns a refusal into a sentence for the user of a command. It returns other errors unchanged.
func (m *Manager) Explain(err error) error {
	switch {
	case errors.Is(err, errno.NoSpace):
		return fmt.Errorf("%s (%w); delete files or snapshots, and try again", m.whyFull(), err)
	case errors.Is(err, errno.ReadOnly):
		return cmp.Or(m.Failure(), errors.New("the volume is read-only; mount it without ro"))
	}
	return err
}

// Report logs an error from work that has no caller to return it to. It ignores nil, and work that was cancelled.
func (d *Metadata) Report(doing string, err error) {
	switch {
	case err == nil || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded):
	case errors.Is(err, index.ErrDamaged):
		d.logger.Error(doing+" failed; unmount, and run gpufs fsck --repair", "error", err)
	default:
		d.logger.Warn(doing+" failed", "error", err)
	}
}

// ReportUnlessFull is like Report, for work that can wait until the disk has room.
func (d *Metadata) ReportUnlessFull(doing string, err error) {
	if !blockstore.IsFull(err) {
		d.Report(doing, err)
	}
}

package rotate

import (
	"context"
	"fmt"
	"time"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/crypt"
	"github.com/gpufs/gpufs/internal/features"
	"github.com/gpufs/gpufs/internal/txn"
)

var setting = index.LocalSetting("rotation")

// record describes the newest rotation. It saves work after a crash, and tells followers of the end. Without it, a rotation starts
// its work again.
type record struct {
	// generation is that of the new key.
	generation crypt.Generation
	// No segment or log file with a higher number than these has anything under an older key.
	segment, commit uint64
	// bytes is what was live in those segments.
	bytes int64
	// ended is in Unix seconds, and is zero until nothing is left under an older key.
	ended int64
}

const recordFormat = "%d %d %d %d %d"

func (r record) String() string {
	return fmt.Sprintf(recordFormat, r.generation, r.segment, r.commit, r.bytes, r.ended)
}

// parseRecord returns the zero record for any text that String does not give.
func parseRecord(text string) (r record) {
	_, err := fmt.Sscanf(text, recordFormat, &r.generation, &r.segment, &r.commit, &r.bytes, &r.ended)
	if err != nil || r.String() != text || r.bytes < 0 || r.ended < 0 {
		return record{}
	}
	return r
}

func loadRecord(m *txn.Manager) record {
	// A record that cannot be read counts as missing.
	text, _ := m.Index.Setting(setting)
	return parseRecord(text)
}

func (r record) endTime() time.Time {
	if r.ended == 0 {
		return time.Time{}
	}
	return time.Unix(r.ended, 0)
}

// commitRecord commits the record that complete returns. That function runs within the commit.
func (j *Job) commitRecord(ctx context.Context, complete func() record) error {
	var r record
	// This needs no claim: the reserve always has room for a commit that is this small.
	err := j.txn.Commit(ctx, func(e *txn.Edit) error {
		r = complete()
		if j.txn.Features().Has(features.Retention) {
			e.SetSetting(setting, r.String())
		}
		return nil
	})
	if err == nil {
		j.update(func(s *state) { s.record = r })
	}
	return err
}

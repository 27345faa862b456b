package txn

import (
	"crypto/rand"
	"fmt"
	"strconv"
	"strings"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
)

// A copy keeps the block ids of its source. But a store that goes back to an older state, and a copy that is written to, give
// out ids that the other store uses for other bytes. A checksum cannot tell those blocks apart: all data that ends in its
// own CRC has the same one.
//
// So a store records its writers. Each Manager that adds blocks draws a random token, and keeps it in a copied setting together
// with the last id that it has given out. One writer's commits form a single line, and ids only grow along a line. If two stores
// have the same token, they therefore agree about all ids up to the lower of their two figures. A writer that records nothing,
// such as an older gpufs, only leaves its own blocks without this proof.

const (
	// writersRemembered bounds the number of records. Writer n replaces the record of writer n - writersRemembered.
	writersRemembered = 1024
	// writerTokenLength is in digits of base 32, and so gives 80 bits.
	writerTokenLength = 16
)

// writerCountSetting is the number of writers that have been recorded.
var writerCountSetting = index.CopiedSetting("writers")

func writerSetting(number uint64) index.Setting {
	return index.CopiedSetting("writer/" + strconv.FormatUint(number%writersRemembered, 10))
}

// writerIdentity is empty until the Manager has added a block.
type writerIdentity struct {
	token   string
	setting index.Setting
}

// recordWriter is for a commit that has added blocks.
func (m *Manager) recordWriter(e *Edit) error {
	// A reader commits only in memory, when it replays the intent log.
	if m.options.ReadOnly || !e.state.Features.Has(features.Retention) {
		return nil
	}
	if m.writer.token == "" {
		count, err := readWriterCount(e.reader)
		if err != nil {
			return err
		}
		m.writer = writerIdentity{rand.Text()[:writerTokenLength], writerSetting(count)}
		e.batch.SetSetting(writerCountSetting, strconv.FormatUint(count+1, 10))
	}
	e.batch.SetSetting(m.writer.setting, fmt.Sprintf("%s %d", m.writer.token, e.state.LastBlock))
	return nil
}

// readWriterCount takes a malformed count for zero, which can only cost proofs.
func readWriterCount(r index.Reader) (uint64, error) {
	text, err := r.Setting(writerCountSetting)
	count, parseErr := strconv.ParseUint(text, 10, 63)
	if parseErr != nil {
		return 0, err
	}
	return count, err
}

// parseWriter returns an empty token for a record that is missing or malformed.
func parseWriter(text string) (token string, last index.BlockID) {
	token, digits, _ := strings.Cut(text, " ")
	number, err := strconv.ParseUint(digits, 10, 64)
	if err != nil || len(token) != writerTokenLength {
		return "", 0
	}
	return token, index.BlockID(number)
}

// LastSharedBlock returns an id up to which two stores are known to mean the same bytes by the same id. It is zero if their
// records of writers prove nothing.
func LastSharedBlock(a, b index.Reader) (index.BlockID, error) {
	countA, err := readWriterCount(a)
	if err != nil {
		return 0, err
	}
	countB, err := readWriterCount(b)
	if err != nil {
		return 0, err
	}
	count := min(countA, countB)
	for age := range min(count, writersRemembered) {
		setting := writerSetting(count - 1 - age)
		textA, err := a.Setting(setting)
		if err != nil {
			return 0, err
		}
		textB, err := b.Setting(setting)
		if err != nil {
			return 0, err
		}
		if last := lastOfBoth(textA, textB); last != 0 {
			return last, nil
		}
	}
	return 0, nil
}

// HasParted reports whether the records of writers prove that a copy has blocks which were written outside the history of its source.
func HasParted(source, copied index.Reader) (bool, error) {
	inSource, err := readWriterCount(source)
	if err != nil {
		return false, err
	}
	inCopy, err := readWriterCount(copied)
	if err != nil || inCopy == 0 || inSource >= inCopy+writersRemembered {
		// There is no record, or the source has replaced it.
		return false, err
	}
	text, err := copied.Setting(writerSetting(inCopy - 1))
	if err != nil {
		return false, err
	}
	_, last := parseWriter(text)
	shared, err := LastSharedBlock(source, copied)
	return shared < last, err
}

// LastWriter describes the newest writer of a store as its number, a space and its record. It is empty if there is none.
func LastWriter(r index.Reader) (string, error) {
	count, err := readWriterCount(r)
	if err != nil || count == 0 {
		return "", err
	}
	record, err := r.Setting(writerSetting(count - 1))
	return fmt.Sprintf("%d %s", count-1, record), err
}

// LastBlockSharedWith is like LastSharedBlock, for a store of which only the result of LastWriter has been kept.
func LastBlockSharedWith(lastWriter string, r index.Reader) (index.BlockID, error) {
	digits, record, _ := strings.Cut(lastWriter, " ")
	// A malformed number only selects a record with another token.
	number, _ := strconv.ParseUint(digits, 10, 64)
	own, err := r.Setting(writerSetting(number))
	return lastOfBoth(record, own), err
}

// lastOfBoth returns the last id that two records share, which is zero unless they are of the same writer.
func lastOfBoth(a, b string) index.BlockID {
	tokenA, lastA := parseWriter(a)
	tokenB, lastB := parseWriter(b)
	if tokenA != tokenB {
		return 0
	}
	return min(lastA, lastB)
}

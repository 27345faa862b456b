package txn

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/gpufs/gpufs/index"
	"github.com/gpufs/gpufs/internal/features"
)

// Marks tie a commit to the one before, but cannot show that a checkpoint descends from the state of a follower which lacks the
// commits in between. So in an encrypted store, each Manager keeps a random token and the number of its last commit in a setting.
// One Manager's commits form a single line. A checkpoint that has the token of a follower's last commit, with the same number or a
// higher one, therefore descends from that commit.
//
// The records of lineage.go cannot serve here. They miss commits that add no block, and a copy takes them from its source.

var committerCountSetting = index.LocalSetting("committers")

func committerSetting(number uint64) index.Setting {
	return index.LocalSetting("committer/" + strconv.FormatUint(number%writersRemembered, 10))
}

// committer is a Manager's record. Number counts from one, and is zero if there is no record.
type committer struct {
	number, lastCommit uint64
	token              string
}

// parseNumber takes a missing or malformed number for zero.
func parseNumber(text string) uint64 {
	number, _ := strconv.ParseUint(text, 10, 63)
	return number
}

func parseCommitter(number uint64, text string) committer {
	token, digits, _ := strings.Cut(text, " ")
	return committer{number, parseNumber(digits), token}
}

func (d *Metadata) lastCommitter() (committer, error) {
	text, err := d.Index.Setting(committerCountSetting)
	count := parseNumber(text)
	if err != nil || count == 0 {
		return committer{}, err
	}
	text, err = d.Index.Setting(committerSetting(count))
	return parseCommitter(count, text), err
}

// recordCommitter is for every commit but a fence.
func (m *Manager) recordCommitter(e *Edit) error {
	if !m.isEncrypted() || m.options.ReadOnly || !e.state.Features.Has(features.Retention) {
		return nil
	}
	if m.committerToken == "" {
		m.committerToken = rand.Text()[:writerTokenLength]
	}
	last, err := m.lastCommitter()
	if err != nil {
		return err
	}
	if last.token != m.committerToken {
		last.number++
		e.batch.SetSetting(committerCountSetting, strconv.FormatUint(last.number, 10))
	}
	e.batch.SetSetting(committerSetting(last.number), fmt.Sprintf("%s %d", m.committerToken, e.commit))
	return nil
}

// ErrRolledBack says that the store's history no longer has a follower's last commit.
var ErrRolledBack = errors.New("the store went back to an older state, and has another history since")

// CheckDescent takes what a leap to a checkpoint would change. It returns ErrRolledBack if the records prove that the checkpoint
// does not descend from the index's last commit.
func (d *Metadata) CheckDescent(leap index.Touched) error {
	own, err := d.lastCommitter()
	if err != nil || own.number == 0 {
		return err
	}
	text, changes := leap.Settings[committerSetting(own.number)]
	isReplaced := parseNumber(leap.Settings[committerCountSetting]) >= own.number+writersRemembered
	if !changes || isReplaced {
		return nil
	}
	if later := parseCommitter(own.number, text); later.token != own.token || later.lastCommit < own.lastCommit {
		return ErrRolledBack
	}
	return nil
}

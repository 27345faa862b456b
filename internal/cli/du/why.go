package du

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/control/inquiry"
)

// Cause is a reason why a tree is not smaller. The values appear in JSON, and never change.
type Cause string

// These causes divide a tree's stored bytes between them.
const (
	Policy            Cause = "policy"
	OlderSetting      Cause = "older-setting"
	AlreadyCompressed Cause = "already-compressed"
	TinyFiles         Cause = "tiny-files"
	Numbers           Cause = "numbers"
	Deltas            Cause = "deltas"
	DeletedBases      Cause = "deleted-bases"
	Compressed        Cause = "compressed"
	NotExamined       Cause = "not-examined"
)

// These causes are additional: their bytes are counted above too, or are no part of the tree any more.
const (
	Snapshots  Cause = "snapshots"
	Duplicates Cause = "duplicates"
	NoDeltas   Cause = "no-deltas"
	NoFloats   Cause = "no-floats"
	Level      Cause = "level"
)

// IsAdditional reports whether the cause is outside the division of the stored bytes.
func (c Cause) IsAdditional() bool {
	return slices.Contains([]Cause{Snapshots, Duplicates, NoDeltas, NoFloats, Level}, c)
}

// Finding is a cause, and the bytes that it applies to.
type Finding struct {
	Cause       Cause
	StoredBytes int64
	// Description is in whole sentences.
	Description string
	// Command is a line for a shell, or is empty if none would help. SavingBytes estimates what it would free.
	Command     string
	SavingBytes int64
}

// Explanation says why a tree is not smaller.
type Explanation struct {
	Usage
	// Findings has the additional ones last. Within each half, the largest savings come first, and then the largest sizes.
	Findings []Finding
	// Notes say what could not be examined, and who may run the commands.
	Notes []string
}

// Explain is Measure, and also finds the causes of the tree's size.
//
// It sorts the blocks by their records first (census.go). It then compresses a sample of them under other settings (sample.go),
// so that it blames a setting, and offers a command, only if the data would in fact shrink (why_settings.go). Last come the
// savings that need no other setting (why_sharing.go).
func (s *Scanner) Explain(ctx context.Context, path string) (Explanation, error) {
	top, err := target.Locate(path)
	if err != nil {
		return Explanation{}, err
	}
	has, err := inquiry.Features(top.Path)
	var stat unix.Stat_t
	switch {
	case !errors.Is(err, unix.ENODATA):
	case unix.Stat(top.Path, &stat) == nil && stat.Mode&unix.S_IFMT != unix.S_IFDIR && stat.Mode&unix.S_IFMT != unix.S_IFREG:
		return Explanation{}, fmt.Errorf("%s has no data; name a regular file or a directory", path)
	default:
		return Explanation{}, fmt.Errorf("the daemon of %s is too old for --why; run gpufs restart %[1]s, or unmount and mount again", top.Mount.Point)
	}
	if err != nil {
		return Explanation{}, fmt.Errorf("cannot read %s: %w", path, target.WithCure(err))
	}
	e := &explainer{census: newCensus(top.Path, has), file: top, remaining: map[Cause]int64{}, examples: map[Cause]map[string]float64{}}
	e.Usage, err = s.measure(path, top, e.census)
	if err != nil {
		return Explanation{}, err
	}
	for _, step := range []func() error{e.explainSettings, e.explainData} {
		if err := step(); err != nil {
			return Explanation{}, fmt.Errorf("cannot try a sample of %s: %w", path, err)
		}
	}
	e.explainDuplicates()
	e.explainDeltas()
	if err := e.explainSnapshots(ctx); err != nil {
		return Explanation{}, err
	}
	e.finish()
	return e.Explanation, nil
}

type explainer struct {
	Explanation
	*census
	file target.File
	// remaining has the bytes that no setting is to blame for. examples has the weight of the sampled files among them.
	remaining map[Cause]int64
	examples  map[Cause]map[string]float64
	// isAdmin says that the caller may control the daemon.
	isAdmin bool
}

func (e *explainer) report(f Finding) {
	if f.StoredBytes > 0 {
		e.Findings = append(e.Findings, f)
	}
}

// matters reports whether a saving is worth mentioning in a tree of this size.
func (e *explainer) matters(saving int64) bool { return saving >= max(e.StoredBytes/100, 4<<10) }

func (e *explainer) finish() {
	hasCommands := slices.ContainsFunc(e.Findings, func(f Finding) bool { return f.Command != "" })
	switch {
	case e.file.Ino.InSnapshot():
		for i := range e.Findings {
			e.Findings[i].Command, e.Findings[i].SavingBytes = "", 0
		}
		e.Findings = slices.DeleteFunc(e.Findings, func(f Finding) bool { return f.Cause.IsAdditional() })
		e.Notes = append(e.Notes, "A snapshot cannot be changed. For commands that help, run this on the live files.")
	case !hasCommands && e.StoredBytes > 0:
		e.Notes = append(e.Notes, "No command would make it much smaller.")
	case !hasCommands:
		e.Notes = append(e.Notes, "It has no data.")
	case e.file.Mount.ReadOnly():
		e.Notes = append(e.Notes, "This mount is read-only. The commands need a writable one.")
	case !e.isAdmin:
		e.Notes = append(e.Notes, "You can run recompress, dedup and delta only if the mount has self_service, and only on your own "+
			"files. They then leave alone what a snapshot or another user shares.")
	}
	rank := map[bool]int{true: 1}
	slices.SortStableFunc(e.Findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(rank[a.Cause.IsAdditional()], rank[b.Cause.IsAdditional()]),
			cmp.Compare(b.SavingBytes, a.SavingBytes), cmp.Compare(b.StoredBytes, a.StoredBytes))
	})
}

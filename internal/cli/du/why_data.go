package du

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// explainData reports the bytes that are as they are because of the data itself.
func (e *explainer) explainData() error {
	// The census sees only the files' own blocks.
	e.remaining[DeletedBases] = e.StoredBytes - e.storedBytes
	for _, f := range []Finding{
		{Cause: AlreadyCompressed, Description: "Already compressed, encrypted or random" + e.example(AlreadyCompressed) + ". No setting helps."},
		{Cause: Numbers, Description: "Arrays of numbers" + e.example(Numbers) + ". Their low bits do not compress."},
		{Cause: Deltas, Description: "Stored as differences from other files."},
		{Cause: DeletedBases, Description: "Deleted data that deltas need as their base. gpufs frees it by itself once that saves space."},
		{Cause: Compressed, Description: "Compressed as usual."},
	} {
		f.StoredBytes = e.remaining[f.Cause]
		e.report(f)
	}
	return e.explainTinyFiles()
}

// example names the sampled file that has most of a cause's bytes, as a part of a sentence.
func (e *explainer) example(cause Cause) string {
	weights := e.examples[cause]
	if len(weights) == 0 {
		return ""
	}
	return ", such as " + slices.MaxFunc(slices.Sorted(maps.Keys(weights)), func(a, b string) int { return cmp.Compare(weights[a], weights[b]) })
}

func (e *explainer) explainTinyFiles() error {
	f := Finding{Cause: TinyFiles, StoredBytes: e.remaining[TinyFiles]}
	if f.StoredBytes == 0 {
		return nil
	}
	f.Description = fmt.Sprintf("Tiny files, each compressed alone. The tree has %s of up to %s.", human.Files(e.tinyFiles), human.Bytes(maxTinyBytes))
	// The archive gets the setting of the innermost region around it. Regions are listed before those inside them.
	setting := e.effective(codec.Default())
	for _, r := range e.regions {
		if mounttable.Within(string(e.tinyUnder), r.path) {
			setting = r.setting
		}
	}
	saving, err := e.tiny.archiveSaving(setting)
	// A setting may have been blamed for some of them.
	saving = int64(float64(saving) * float64(f.StoredBytes) / float64(e.tiny.total))
	if e.matters(saving) && e.matters(e.heldTinyBytes) {
		f.Description += fmt.Sprintf(" Snapshots have %s of them, which deleting them would not free.", human.Bytes(e.heldTinyBytes))
	}
	saving -= e.heldTinyBytes
	if err == nil && helps(saving, f.StoredBytes) && e.matters(saving) {
		// With set -C, the command never replaces an earlier archive, whose files may have been deleted since. With the umask,
		// the archive shows no private file to other users.
		f.Description += " An archive of them is smaller, which saves space once you delete them."
		f.Command = fmt.Sprintf("(set -C && umask 077 && cd %s && find . -xdev -type f -size -%dc ! -name tiny-files.tar -print0 | "+
			"tar --null -T - -cf - > tiny-files.tar)", human.ShellWord(string(e.tinyUnder)), maxTinyBytes+1)
		f.SavingBytes = saving
	}
	e.report(f)
	return err
}

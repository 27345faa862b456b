package backup

import (
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpufs/gpufs/index"
)

// MaxKeep is the most copies that a target can keep. It bounds the size of the setting that lists them.
const MaxKeep = 2000

// These settings belong to the target. docs/format.md gives their text.
var (
	keepSetting   = index.LocalSetting("keep")
	keptSetting   = index.LocalSetting("kept-copies")
	sourceSetting = index.LocalSetting("copied-from")
)

// keepUnset is the limit of a target that has never been given one.
const keepUnset = -1

// retention is what a target remembers between copies.
type retention struct {
	keep int
	// kept has the times of the copies that this store keeps itself, in Unix nanoseconds and in the order in which they will
	// expire. Any other snapshot of that kind is there because the source has it. A time identifies a copy, since its name, number and
	// commit all give way to those of the source's snapshots.
	kept []int64
	// source is the id of the store that the last copy came from, in hexadecimal.
	source string
}

func readRetention(r index.Reader) (retention, error) {
	texts := map[index.Setting]string{}
	for _, setting := range []index.Setting{keepSetting, keptSetting, sourceSetting} {
		text, err := r.Setting(setting)
		if err != nil {
			return retention{}, err
		}
		texts[setting] = text
	}
	return parseRetention(texts)
}

func parseRetention(texts map[index.Setting]string) (retention, error) {
	malformed := func(name, text string) error {
		return fmt.Errorf("%w: the setting %s has the text %q", index.ErrDamaged, name, text)
	}
	r := retention{keep: keepUnset, source: texts[sourceSetting]}
	if text := texts[keepSetting]; text != "" {
		keep, err := strconv.Atoi(text)
		if err != nil || keep < 0 || keep > MaxKeep {
			return retention{}, malformed("keep", text)
		}
		r.keep = keep
	}
	for word := range strings.FieldsSeq(texts[keptSetting]) {
		time, err := strconv.ParseInt(word, 10, 64)
		if err != nil || slices.Contains(r.kept, time) {
			return retention{}, malformed("kept-copies", word)
		}
		r.kept = append(r.kept, time)
	}
	if _, err := hex.DecodeString(r.source); err != nil {
		return retention{}, malformed("copied-from", r.source)
	}
	return r, nil
}

func (r retention) texts() map[index.Setting]string {
	words := make([]string, len(r.kept))
	for i, time := range r.kept {
		words[i] = strconv.FormatInt(time, 10)
	}
	texts := map[index.Setting]string{keepSetting: "", keptSetting: strings.Join(words, " "), sourceSetting: r.source}
	if r.keep != keepUnset {
		texts[keepSetting] = strconv.Itoa(r.keep)
	}
	return texts
}

// changesSince returns the settings that differ from earlier ones.
func (r retention) changesSince(earlier retention) map[index.Setting]string {
	changes := r.texts()
	for setting, text := range earlier.texts() {
		if changes[setting] == text {
			delete(changes, setting)
		}
	}
	return changes
}

// CheckSettings returns an error if a store's settings about its kept copies are malformed.
func CheckSettings(r index.Reader) error {
	_, err := readRetention(r)
	return err
}

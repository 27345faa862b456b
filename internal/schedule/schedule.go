// Package schedule has the rules of the snapshot schedule: its words, when a snapshot is due, and which snapshots to keep.
// It holds no state and reads no clock. Package jobs/retention applies the rules to a volume.
package schedule

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/internal/text/spelling"
)

const (
	off = "off"
	// maxCount keeps a schedule well within the number of snapshots that a volume can have.
	maxCount = 10_000
	// maxPercent refuses a share that no useful volume could keep free.
	maxPercent = 90
)

// Schedule says which snapshots to take and keep. The zero value is off.
type Schedule struct {
	// Hourly, Daily and Weekly are the numbers of hours, days and weeks whose last snapshot is kept.
	Hourly, Daily, Weekly int
	// The oldest snapshots are dropped while less than this is free. At most one of the two is not zero.
	MinFreeBytes, MinFreePercent int64
}

// IsOn reports whether the schedule takes snapshots.
func (s Schedule) IsOn() bool { return s.Hourly+s.Daily+s.Weekly > 0 }

// WatchesSpace reports whether the schedule drops snapshots when space runs low.
func (s Schedule) WatchesSpace() bool { return s.MinFreeBytes > 0 || s.MinFreePercent > 0 }

// MinFree returns the bytes to keep free in a filesystem of the given size.
func (s Schedule) MinFree(size int64) int64 { return max(s.MinFreeBytes, size/100*s.MinFreePercent) }

// String returns the words from which Parse makes the same schedule.
func (s Schedule) String() string {
	if !s.IsOn() {
		return off
	}
	var words []string
	for _, t := range s.tiers() {
		if t.count > 0 {
			words = append(words, fmt.Sprintf("%s=%d", t.key, t.count))
		}
	}
	if s.MinFreePercent > 0 {
		words = append(words, fmt.Sprintf("min_free=%d%%", s.MinFreePercent))
	} else if s.MinFreeBytes > 0 {
		words = append(words, "min_free="+exactSize(s.MinFreeBytes))
	}
	return strings.Join(words, " ")
}

// exactSize uses the largest unit that divides the size.
func exactSize(bytes int64) string {
	suffix := ""
	for _, unit := range "KMGTP" {
		if bytes%1024 != 0 {
			break
		}
		bytes, suffix = bytes/1024, string(unit)
	}
	return fmt.Sprint(bytes, suffix)
}

// Parse reads a whole schedule. An empty text is off.
func Parse(text string) (Schedule, error) { return Schedule{}.With(text) }

// With returns the schedule after a change such as "daily=7 min_free=10%" or "off". Keys that the change does not name keep
// their values.
func (s Schedule) With(change string) (Schedule, error) {
	changed, setsMinFree, err := s.apply(change)
	switch {
	case err != nil:
		return Schedule{}, err
	case changed.IsOn():
		return changed, nil
	case setsMinFree && changed.WatchesSpace():
		return Schedule{}, errors.New("min_free drops only scheduled snapshots; also give hourly=N, daily=N or weekly=N")
	}
	return Schedule{}, nil
}

// CheckChange returns an error if With would refuse the change for every schedule.
func CheckChange(change string) error {
	_, _, err := Schedule{}.apply(change)
	return err
}

func (s Schedule) apply(change string) (_ Schedule, setsMinFree bool, err error) {
	words := splitWords(change)
	if len(words) == 1 && strings.EqualFold(words[0], off) {
		return Schedule{}, false, nil
	}
	for _, word := range words {
		typedKey, value, hasValue := strings.Cut(word, "=")
		key := strings.ToLower(strings.ReplaceAll(typedKey, "-", "_"))
		count := map[string]*int{"hourly": &s.Hourly, "daily": &s.Daily, "weekly": &s.Weekly}[key]
		switch {
		case key == off:
			return s, false, errors.New("off ends the whole schedule, so it must stand alone; use a count of 0 to end a part of it")
		case count == nil && key != "min_free":
			return s, false, fmt.Errorf("a schedule has no key %q; %s", typedKey, spelling.Advice(key, "hourly", "daily", "weekly", "min_free", off))
		case !hasValue:
			return s, false, fmt.Errorf("%q needs a value, as in hourly=24 daily=7 weekly=4 min_free=10%%", word)
		case count != nil:
			*count, err = parseCount(value)
		default:
			s.MinFreeBytes, s.MinFreePercent, err = parseMinFree(value)
			setsMinFree = true
		}
		if err != nil {
			return s, false, fmt.Errorf("%s: %w", key, err)
		}
	}
	return s, setsMinFree, nil
}

// splitWords takes spaces, and commas as in mount options, for separators. A piece that cannot be a word of its own belongs
// to the value before it, as in "min_free=10 GB" and "hourly=1,000".
func splitWords(text string) (words []string) {
	for _, field := range strings.FieldsFunc(text, unicode.IsSpace) {
		separator := " "
		for piece := range strings.SplitSeq(field, ",") {
			continuesNumber := separator == "," && piece != "" && unicode.IsDigit(rune(piece[0]))
			_, sizeErr := human.ParseBytes("1" + piece)
			isUnit := piece == "%" || sizeErr == nil && piece != "" && unicode.IsLetter(rune(piece[0]))
			switch {
			case len(words) > 0 && (continuesNumber || isUnit):
				words[len(words)-1] += separator + piece
			case piece != "":
				words = append(words, piece)
			}
			separator = ","
		}
	}
	return words
}

func isNone(value string) bool {
	return value == "" || strings.EqualFold(value, off) || strings.EqualFold(value, "none")
}

func parseCount(value string) (int, error) {
	if isNone(value) {
		return 0, nil
	}
	count, err := human.ParseCount(value)
	if err != nil || count > maxCount {
		return 0, fmt.Errorf("%q is not a number of snapshots to keep; use one from 0 to %d", value, maxCount)
	}
	return int(count), nil
}

func parseMinFree(value string) (bytes, percent int64, err error) {
	if isNone(value) {
		return 0, 0, nil
	}
	number, isShare := strings.CutSuffix(value, "%")
	if !isShare {
		bytes, err = human.ParseBytes(value)
		const smallest = 1 << 20
		if err == nil && bytes > 0 && bytes < smallest {
			err = fmt.Errorf("%q is less than 1M; use a size such as 10G, or a share such as 10%%", value)
		}
		return bytes, 0, err
	}
	percent, err = strconv.ParseInt(strings.TrimSpace(number), 10, 64)
	if err != nil || percent < 0 || percent > maxPercent {
		return 0, 0, fmt.Errorf("%q is not a share to keep free; use a whole number from 0%% to %d%%", value, maxPercent)
	}
	return 0, percent, nil
}

package du

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpufs/gpufs/codec"
	"github.com/gpufs/gpufs/internal/policy"
	"github.com/gpufs/gpufs/internal/sys/mounttable"
	"github.com/gpufs/gpufs/internal/text/human"
)

// maxTried is the number of regions whose samples are read.
const maxTried = 32

// rewrite is a finding whose command ends by recompressing a path of one region.
type rewrite struct {
	Finding
	region *region
	path   string
}

// settingsReview collects what the trials of all regions have shown.
type settingsReview struct {
	*explainer
	rewrites []rewrite
	// growth is what recompress would add to a region whose setting is now weaker than the one that wrote its blocks.
	growth map[*region]int64
}

// explainSettings reports the bytes for which a setting is to blame, and adds the others to remaining.
func (e *explainer) explainSettings() error {
	review := settingsReview{explainer: e, growth: map[*region]int64{}}
	regions := slices.SortedStableFunc(slices.Values(e.regions), func(a, b *region) int {
		return cmp.Compare(b.current.total+b.outdated.total, a.current.total+a.outdated.total)
	})
	var untried int64
	for i, r := range append(regions, &e.overflow) {
		e.remaining[Deltas] += r.deltaBytes
		if i >= maxTried || r == &e.overflow {
			untried += r.current.total + r.outdated.total
		} else if err := review.try(r); err != nil {
			return err
		}
	}
	for _, w := range review.rewrites {
		e.report(review.withRecompress(w))
	}
	e.report(Finding{Cause: NotExamined, StoredBytes: untried, Description: fmt.Sprintf(
		"Not examined: the tree has more than %d places with a setting of their own. Run this on a part of it.", maxTried)})
	return nil
}

// regionTrial has the trials of a region's two piles.
type regionTrial struct{ current, outdated *trial }

// with returns the forecasts for both piles, and the sum of their savings.
func (t regionTrial) with(setting codec.Setting) (current, outdated forecast, saving int64, err error) {
	current, err = t.current.with(setting)
	if err == nil {
		outdated, err = t.outdated.with(setting)
	}
	return current, outdated, current.saving + outdated.saving, err
}

func helps(saving, bytes int64) bool {
	return saving > 0 && isWorthwhile(float64(bytes), float64(bytes-saving))
}

func (v *settingsReview) try(r *region) (err error) {
	var t regionTrial
	t.current, err = newTrial(&r.current)
	if err != nil {
		return err
	}
	t.outdated, err = newTrial(&r.outdated)
	if err != nil {
		return err
	}
	updated, err := t.outdated.with(r.setting)
	if err != nil {
		return err
	}
	v.growth[r] = max(-updated.saving, 0)
	if !r.setting.Floats {
		v.growth[r] += r.deltaSaving
	}
	// The default setting is the measure of a policy, but a higher level stays.
	standard := codec.Default()
	standard.Level = max(standard.Level, r.setting.Level)
	standard = v.effective(standard)
	if standard != r.setting {
		if blamed, err := v.tryStandard(r, t, standard, updated.saving); blamed || err != nil {
			return err
		}
	}
	v.divide(t.current, forecast{})
	if helps(updated.saving, r.outdated.total) {
		v.rewrites = append(v.rewrites, rewrite{region: r, path: string(r.outdated.under), Finding: Finding{
			Cause: OlderSetting, StoredBytes: v.divide(t.outdated, updated), SavingBytes: updated.saving,
			Description: fmt.Sprintf("Written under an older setting%s. It is now %s.", oldSetting(t.outdated, updated, r.setting), describe(r.setting)),
		}})
	} else {
		v.divide(t.outdated, forecast{})
	}
	if standard != r.setting {
		return nil
	}
	return v.tryStronger(r, t)
}

// tryStandard blames the region's policy if the standard setting saves clearly more than recompressing alone does.
func (v *settingsReview) tryStandard(r *region, t regionTrial, standard codec.Setting, savingAlone int64) (blamed bool, err error) {
	current, outdated, saving, err := t.with(standard)
	if err != nil || !helps(saving-max(savingAlone, 0), r.current.total+r.outdated.total) {
		return false, err
	}
	var weak, better []string
	has, wanted := policy.Values(r.setting), policy.Values(standard)
	for i, key := range policy.Keys {
		if has[i] != wanted[i] {
			weak = append(weak, fmt.Sprintf("%s=%s %s", key, has[i], v.origin(r, key)))
			better = append(better, key+"="+wanted[i])
		}
	}
	v.rewrites = append(v.rewrites, rewrite{region: r, path: r.path, Finding: Finding{
		Cause: Policy, StoredBytes: v.divide(t.current, current) + v.divide(t.outdated, outdated), SavingBytes: saving,
		Description: "A policy: " + strings.Join(weak, ", and ") + ".",
		Command:     fmt.Sprintf("gpufs set %s %s", human.ShellWord(r.path), strings.Join(better, " ")),
	}})
	return true, nil
}

func (v *settingsReview) origin(r *region, key string) string {
	switch r.choices[key].From {
	case "here":
		return "is set on " + r.path
	case "mount":
		return "is a mount option"
	}
	return "is inherited by " + r.path
}

// tryStronger tries what goes beyond the standard setting. It leaves out of each saving what recompressing alone saves.
func (v *settingsReview) tryStronger(r *region, t regionTrial) error {
	offer := func(t regionTrial, setting codec.Setting, f Finding) error {
		if setting == r.setting {
			return nil
		}
		alone, err := t.outdated.with(r.setting)
		if err != nil {
			return err
		}
		_, _, saving, err := t.with(setting)
		f.StoredBytes, f.SavingBytes = r.current.total+r.outdated.total, saving-max(alone.saving, 0)
		if err == nil && helps(f.SavingBytes, f.StoredBytes) && v.matters(f.SavingBytes) {
			v.rewrites = append(v.rewrites, rewrite{f, r, r.path})
		}
		return err
	}
	withFloats, highest := r.setting, r.setting
	withFloats.Floats, highest.Level = true, codec.MaxLevel
	err := offer(t, withFloats, Finding{
		Cause:       NoFloats,
		Description: "The store lacks the codec for floating-point numbers. Once it is enabled, an older gpufs cannot open the store.",
		Command:     fmt.Sprintf("gpufs features %s --enable floats", human.ShellWord(v.file.Mount.Point)),
	})
	if err != nil {
		return err
	}
	return offer(regionTrial{t.current.shortened(), t.outdated.shortened()}, highest, Finding{
		Cause:       Level,
		Description: fmt.Sprintf("Level %d compresses better than level %d, and makes writing slower.", highest.Level, r.setting.Level),
		Command:     fmt.Sprintf("gpufs set %s level=%d", human.ShellWord(r.path), highest.Level),
	})
}

// divide returns the bytes of a pile that would shrink according to a forecast, and adds the others to remaining.
func (v *settingsReview) divide(t *trial, f forecast) (shrinking int64) {
	sampled, gaining := map[Cause]float64{}, map[Cause]float64{}
	for i, b := range t.sample.blocks {
		weight := t.sample.weight(b)
		sampled[b.cause] += weight
		if f.shrinks != nil && f.shrinks[i] {
			gaining[b.cause] += weight
			continue
		}
		if v.examples[b.cause] == nil {
			v.examples[b.cause] = map[string]float64{}
		}
		v.examples[b.cause][b.path] += weight
	}
	for cause, bytes := range t.pile.bytes {
		var part int64
		if gaining[cause] > 0 {
			part = int64(gaining[cause] / sampled[cause] * float64(bytes))
		}
		shrinking += part
		v.remaining[cause] += bytes - part
	}
	return shrinking
}

// withRecompress completes a command. Recompressing a path also rewrites the other regions under it, which may grow.
func (v *settingsReview) withRecompress(w rewrite) Finding {
	var growth int64
	for other, bytes := range v.growth {
		if other != w.region && mounttable.Within(other.path, w.path) {
			growth += bytes
		}
	}
	f := w.Finding
	f.Command = joinCommands(f.Command, "gpufs recompress "+human.ShellWord(w.path))
	if v.matters(growth) || growth >= f.SavingBytes {
		f.Description += fmt.Sprintf(" Recompressing also adds %s where the setting below %s has become weaker.", human.Bytes(growth), w.path)
	}
	f.SavingBytes -= growth
	if f.SavingBytes <= 0 {
		f.Command, f.SavingBytes = "", 0
	}
	return f
}

func joinCommands(first, second string) string {
	if first == "" {
		return second
	}
	return first + " && " + second
}

// oldSetting names the setting of the first block that would shrink, as the end of a sentence.
func oldSetting(t *trial, f forecast, current codec.Setting) string {
	i := slices.Index(f.shrinks, true)
	if i < 0 {
		return ""
	}
	b := t.sample.blocks[i]
	old, known := b.Recipe.Setting()
	switch {
	case b.Recipe == 0:
		return ", such as codec=none"
	case !known:
		return ", or compressed by a program that wrote straight from its GPU"
	case describe(old) == describe(current):
		return ", before the store had the codec for floating-point numbers"
	}
	return ", such as " + describe(old)
}

// describe leaves out the filter if it is the default or has no effect.
func describe(s codec.Setting) string {
	text := fmt.Sprintf("codec=%v level=%d", s.Codec, s.Level)
	if !s.Filter && s.Codec != codec.LZ4 {
		text += " filter=none"
	}
	return text
}

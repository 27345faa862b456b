package index

// A Setting names a piece of text that is stored with the volume, outside the file tree. So snapshots do not have it, and a
// restore leaves it as it is. Only a store with the feature `retention` may have settings.
type Setting struct{ key key }

const (
	tableSettings key = "k"
	// The second letter of a setting's key says what a copy of the store does with it.
	copiedSettings = tableSettings + "c"
	localSettings  = tableSettings + "l"
)

// CopiedSetting returns a setting that a copy takes from its source, as it takes the files.
func CopiedSetting(name string) Setting { return Setting{copiedSettings + key(name)} }

// LocalSetting returns a setting that belongs to one store. A copy neither takes the source's nor changes the target's.
func LocalSetting(name string) Setting { return Setting{localSettings + key(name)} }

// IsCopied reports whether the setting came from CopiedSetting.
func (s Setting) IsCopied() bool { return s.key[:len(copiedSettings)] == copiedSettings }

func decodeSetting(c change) (string, error) {
	d := decodeValue(c.value)
	text := d.text()
	return text, d.finish(c.key)
}

// Setting returns a setting's text, which is empty if it is not set.
func (r Reader) Setting(s Setting) (string, error) {
	value, err := r.get(s.key)
	if value == nil {
		return "", err
	}
	text, err := decodeSetting(change{s.key, value})
	return text, r.skipUnknown(err)
}

// CheckSettings returns an error if the record of any setting is malformed, and reports whether there is any.
func (r Reader) CheckSettings() (found bool, err error) {
	err = r.scan(tableSettings, tableSettings.end(), func(c change) error {
		found = true
		_, err := decodeSetting(c)
		return err
	})
	return found, err
}

// SetSetting stores a setting, or removes it if the text is empty.
func (b *Batch) SetSetting(s Setting, text string) {
	var value []byte
	if text != "" {
		value = newValue(0).text(text)
	}
	b.set(s.key, value)
}

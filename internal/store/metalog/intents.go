package metalog

import "github.com/gpufs/gpufs/internal/crypt"

// Intents seals or opens the entries that an intent log has for one commit, in order. The first entry authenticates the mark of
// the commit before, and each later one the salt of the entry before. In a plain store, entries pass unchanged.
type Intents struct {
	keys    *crypt.Keyring
	commit  uint64
	follows Mark
}

// Intents starts the entries for the commit that follows a position.
func (l *Log) Intents(after Position) *Intents { return &Intents{l.keys, after.Commit + 1, after.Mark} }

// Seal returns the body of the next entry. If that entry is not appended, no later one may be.
func (in *Intents) Seal(writes []byte) ([]byte, error) {
	if in.keys == nil {
		return writes, nil
	}
	m, err := newMessage(in.keys, forIntent, in.commit, in.follows)
	if err != nil {
		return nil, err
	}
	in.follows = m.Salt
	return m.seal(writes, true), nil
}

// Open is the reverse of Seal. It overwrites its argument.
func (in *Intents) Open(body []byte) ([]byte, error) {
	if in.keys == nil {
		return body, nil
	}
	m := expectMessage(in.keys, forIntent, in.commit)
	writes, err := m.open(body)
	if err != nil {
		return nil, err
	}
	if err := m.checkFollows(in.follows); err != nil {
		return nil, err
	}
	in.follows = m.Salt
	return writes, nil
}

package metalog

import "github.com/gpufs/gpufs/blockstore"

// Spooled is a commit that may be too large for memory. Its temporary file has the bytes that the journal will get, so it is
// sealed if the log is.
type Spooled struct {
	*blockstore.Spooled
	Link Link
	log  *Log
}

// Spool encodes the commit that follows a position. It does not change the log.
func (l *Log) Spool(after Position, export Parts) (*Spooled, error) {
	link := after.followedBy(Mark{})
	if l.keys != nil {
		m, err := newMessage(l.keys, forCommit, link.Commit, after.Mark)
		if err != nil {
			return nil, err
		}
		link.Mark, export = m.Salt, m.sealAll(export)
	}
	spooled, err := l.framed.Spool(link.Commit, export)
	if err != nil {
		return nil, err
	}
	return &Spooled{spooled, link, l}, nil
}

// Parts calls each with the commit's parts, one at a time.
func (s *Spooled) Parts(each func(part []byte) error) error {
	if s.log.keys == nil {
		return s.Spooled.Parts(each)
	}
	return expectMessage(s.log.keys, forCommit, s.Link.Commit).openAll(s.Spooled.Parts, each)
}

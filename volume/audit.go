package volume

import (
	"fmt"
	"syscall"

	"github.com/gpufs/gpufs/index"
)

const mostProblemsListed = 100

// audit counts everything in an index anew, and compares that with what the index says.
type audit struct {
	reader    index.Reader
	blockSize int64
	report    *Report

	totals     index.Totals
	names      map[Ino]named
	orphans    map[Ino]bool
	references map[index.BlockID]uint64
	blocks     *index.BlockTable
	counted    index.Totals
}

// named is what the directories say of an inode.
type named struct {
	count, kind uint32
}

func newAudit(reader index.Reader, blockSize int64, report *Report) *audit {
	return &audit{
		reader: reader, blockSize: blockSize, report: report, blocks: reader.BlockTable(),
		names: map[Ino]named{}, orphans: map[Ino]bool{}, references: map[index.BlockID]uint64{},
	}
}

func (a *audit) problem(text string) {
	if len(a.report.IndexProblems) < mostProblemsListed {
		a.report.IndexProblems = append(a.report.IndexProblems, text)
	}
}

func (a *audit) compare(what string, number uint64, recorded, counted int64) {
	if recorded != counted {
		a.problem(fmt.Sprintf("%s %d: recorded as %d, counted as %d", what, number, recorded, counted))
	}
}

func (a *audit) run() (err error) {
	// This reads every record, whatever it belongs to.
	if err := a.reader.Export(func([]byte) error { return nil }); err != nil {
		return err
	}
	if a.totals, err = a.reader.Totals(); err != nil {
		return err
	}
	err = walk(a.reader, func(_ string, entry Entry) { a.names[entry.Ino] = named{a.names[entry.Ino].count + 1, entry.Type} })
	if err != nil {
		return err
	}
	err = a.reader.Orphans(func(ino Ino) error {
		a.orphans[ino] = true
		return nil
	})
	if err != nil {
		return err
	}
	if err := a.reader.Inodes(a.inode); err != nil {
		return err
	}
	for ino := range a.names {
		a.problem(fmt.Sprintf("inode %d has a name, but does not exist", ino))
	}
	for ino := range a.orphans {
		a.problem(fmt.Sprintf("inode %d is listed as deleted, but does not exist", ino))
	}
	if err := a.blocksAndSegments(); err != nil {
		return err
	}
	a.compare("inodes below", uint64(a.totals.LastIno)+1, a.totals.Inodes, a.counted.Inodes)
	a.compare("data bytes of inodes below", uint64(a.totals.LastIno)+1, a.totals.DataBytes, a.counted.DataBytes)
	a.compare("stored bytes of blocks below", uint64(a.totals.LastBlock)+1, a.totals.StoredBytes, a.counted.StoredBytes)
	a.report.Inodes, a.report.StoredBytes = a.counted.Inodes, a.counted.StoredBytes
	return nil
}

func (a *audit) inode(ino Ino, inode index.Inode) error {
	if ino <= a.totals.LastIno {
		a.counted.Inodes++
	}
	names, orphan := a.names[ino], a.orphans[ino]
	delete(a.names, ino)
	delete(a.orphans, ino)
	if (names.count == 0) != (orphan || ino == Root) || names.count > 0 && names.kind != fileType(inode.Mode) {
		a.problem(fmt.Sprintf("inode %d does not agree with its %d names", ino, names.count))
	}

	xattrs, err := a.reader.XattrNames(ino)
	if err != nil {
		return err
	}
	var list int64
	for _, name := range xattrs {
		list += listBytes(name)
	}
	a.compare("attribute names of inode", uint64(ino), inode.XattrListBytes, list)

	links := int64(names.count)
	if fileType(inode.Mode) == syscall.S_IFDIR {
		subdirectories, err := a.directory(ino, inode)
		if err != nil {
			return err
		}
		if !orphan {
			links = 2*max(links, 1) + subdirectories
		}
	}
	a.compare("links of inode", uint64(ino), int64(inode.Links), links)
	return a.data(ino, inode)
}

func (a *audit) directory(ino Ino, inode index.Inode) (subdirectories int64, err error) {
	var entries int64
	err = a.reader.Entries(ino, 0, func(listed Entry) error {
		entries++
		found, _, err := a.reader.Lookup(ino, listed.Name)
		if err == nil && (found != listed || listed.Offset > inode.LastOffset) {
			a.problem(fmt.Sprintf("directory %d lists %q, but does not find it so", ino, listed.Name))
		}
		if err != nil || listed.Type != syscall.S_IFDIR {
			return err
		}
		subdirectories++
		child, _, err := a.reader.Inode(listed.Ino)
		a.compare("parent of directory", uint64(listed.Ino), int64(child.Parent), int64(ino))
		return err
	})
	a.compare("entries of directory", uint64(ino), inode.Size, entries)
	return subdirectories, err
}

func (a *audit) data(ino Ino, inode index.Inode) error {
	var plain, stored int64
	err := eachMapped(a.reader, ino, everything, func(number int64, id *index.BlockID) error {
		b, err := a.blocks.Get(*id)
		if int64(b.PlainSize) > min(a.blockSize, inode.Size-number*a.blockSize) {
			a.problem(fmt.Sprintf("block %d reaches beyond its place in inode %d", *id, ino))
		}
		a.references[*id]++
		plain, stored = plain+int64(b.PlainSize), stored+int64(b.StoredSize)
		return err
	}, nil)
	a.compare("data bytes of inode", uint64(ino), inode.DataBytes, plain)
	a.compare("stored bytes of inode", uint64(ino), inode.StoredBytes, stored)
	a.counted.DataBytes += plain
	return err
}

func (a *audit) blocksAndSegments() error {
	segments, err := a.reader.Segments()
	if err != nil {
		return err
	}
	live := map[uint64]int64{}
	err = a.reader.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		a.compare("references to block", uint64(id), int64(b.References), int64(a.references[id]))
		if s := segments[b.Segment]; id < s.First || id > s.Last {
			a.problem(fmt.Sprintf("segment %d does not list block %d", b.Segment, id))
		}
		if live[b.Segment] += int64(b.StoredSize); id <= a.totals.LastBlock {
			a.counted.StoredBytes += int64(b.StoredSize)
		}
		a.report.Blocks++
		return nil
	})
	for number, s := range segments {
		a.compare("live bytes of segment", number, s.LiveBytes, live[number])
	}
	return err
}

package check

import (
	"fmt"

	"github.com/gpufs/gpufs/index"
)

const maxProblemsListed = 100

// audit counts everything in an index afresh, and compares the results with the counts that the index records.
type audit struct {
	reader    index.Reader
	blockSize int64
	report    *Report
	totals    index.Totals
	blocks    *index.BlockTable
	trees     trees
}

func newAudit(reader index.Reader, blockSize int64, report *Report) *audit {
	return &audit{reader: reader, blockSize: blockSize, report: report, blocks: reader.BlockTable()}
}

func (a *audit) hasListedEnough() bool { return len(a.report.IndexProblems) >= maxProblemsListed }

func (a *audit) problem(text string) {
	if !a.hasListedEnough() {
		a.report.IndexProblems = append(a.report.IndexProblems, text)
	}
}

func (a *audit) compare(what string, number uint64, recorded, counted int64) {
	if recorded != counted {
		a.problem(mismatch(what, number, recorded, counted))
	}
}

func mismatch(what string, number uint64, recorded, counted int64) string {
	return fmt.Sprintf("%s %d: recorded as %d, counted as %d", what, number, recorded, counted)
}

// run audits the whole index. It calls keepGoing now and then, and ends if that returns an error.
func (a *audit) run(keepGoing func() error) (err error) {
	// This reads every record, whatever it belongs to.
	if err := a.reader.Export(func([]byte) error { return keepGoing() }); err != nil {
		return err
	}
	a.totals, err = a.reader.Totals()
	if err != nil {
		return err
	}
	a.report.Inodes = a.totals.Inodes
	a.trees, err = readTrees(a.reader, a.totals)
	if err != nil {
		return err
	}
	if err := a.retention(); err != nil {
		return err
	}
	if err := a.history(); err != nil {
		return err
	}
	if err := a.references(a.trees.hasLive); err != nil {
		return err
	}
	if err := a.segments(); err != nil {
		return err
	}
	if err := a.quotas(keepGoing); err != nil {
		return err
	}
	return auditTrees(a, keepGoing)
}

func (a *audit) history() error {
	err := a.reader.History(func(old index.Version) error {
		if !a.totals.Sweeping && len(a.trees.snapshots.Holding(old)) == 0 {
			a.problem(fmt.Sprintf("record %v is in no snapshot", old))
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := a.reader.CheckChangeLists(a.problem); err != nil {
		return err
	}
	return a.reader.Overlaps(func(older, newer index.Version) {
		a.problem(fmt.Sprintf("record %v has another version from commit %d on", older, newer.Birth))
	})
}

// references counts the block references in every page of a map, live and in the history table, whether or not a
// file leads to it, and those that deltas hold.
func (a *audit) references(liveIsWhole bool) error {
	var tally index.Tally
	var liveBytes int64
	err := a.reader.MapVersions(func(page index.Version) error {
		ids, err := page.Blocks()
		for i := 0; i < len(ids) && err == nil && page.Death == index.Alive; i++ {
			var b index.Block
			b, err = a.blocks.Get(ids[i])
			liveBytes += int64(b.PlainSize)
		}
		tally.Add(ids...)
		return err
	})
	if err != nil {
		return err
	}
	if err := a.deltas(&tally); err != nil {
		return err
	}
	if liveIsWhole {
		a.compare("data bytes of maps below", uint64(a.totals.LastIno)+1, a.totals.DataBytes, liveBytes)
	}
	return tally.Each(func(id index.BlockID, references uint64) error {
		b, err := a.blocks.Get(id)
		a.compare("references to block", uint64(id), int64(b.References), int64(references))
		a.report.Blocks++
		return err
	})
}

func (a *audit) segments() error {
	segments, err := a.reader.Segments()
	if err != nil {
		return err
	}
	live := map[uint64]int64{}
	var blocks int64
	err = a.reader.Blocks(0, index.LastPossibleBlock, func(id index.BlockID, b index.Block) error {
		if s := segments[b.Segment]; id < s.First || id > s.Last {
			a.problem(fmt.Sprintf("segment %d does not list block %d", b.Segment, id))
		}
		live[b.Segment] += b.Extent()
		if id <= a.totals.LastBlock {
			a.report.StoredBytes += int64(b.StoredSize)
		}
		blocks++
		return nil
	})
	for number, s := range segments {
		a.compare("live bytes of segment", number, s.LiveBytes, live[number])
	}
	a.compare("blocks in use below", uint64(a.totals.LastBlock)+1, blocks, a.report.Blocks)
	a.compare("stored bytes of blocks below", uint64(a.totals.LastBlock)+1, a.totals.StoredBytes, a.report.StoredBytes)
	return err
}

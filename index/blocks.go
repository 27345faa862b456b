package index

import (
	"fmt"

	"github.com/gpufs/gpufs/codec"
)

// Block says where a block's payload is, and how to decode and check it.
type Block struct {
	Segment             uint64
	Offset              int64
	StoredSize          uint32
	PlainSize           uint32
	StoredSum, PlainSum uint32
	Codec               codec.Codec
	Filter              codec.Filter
	Recipe              Recipe
	// Seal belongs to the place, since each copy of a payload is encrypted anew. StoredSize and StoredSum describe the payload
	// before encryption.
	Seal Seal

	// The next five are zero unless the codec is Delta.

	// Depth is higher than that of every base, and at most MaxDepth.
	Depth uint8
	// AloneSize is the stored size that the block would have if it were no delta, or zero if that is not known.
	AloneSize uint32
	Bases     Bases
	// File and Number say where the block was when it became a delta. Like those of a BaseRange, they are only a hint.
	File   Ino
	Number int64

	// References counts the places that name the block, in the block maps of the live tree and of the history, and the deltas
	// that have it as a base. It is zero for a block that does not exist.
	References uint64
	// Dependants is how many of the references come from deltas.
	Dependants uint64
}

// Recipe is the compression setting that a block was written under, packed into a byte. Settings that compress alike have
// the same recipe, so recompression can skip the blocks that it would not change.
type Recipe uint8

// RecipeOf returns the recipe of a setting, which must be valid.
func RecipeOf(s codec.Setting) Recipe {
	if s.Codec == codec.None {
		return 0
	}
	recipe := Recipe(s.Level) | Recipe(s.Codec)<<recipeCodecShift
	if s.Filter && s.Codec != codec.LZ4 {
		recipe |= recipeFilter
	}
	if s.Floats {
		recipe |= recipeFloats
	}
	return recipe
}

// From its lowest bit up, a recipe has the level, the filter, the codec and the floats of its setting.
const (
	recipeFilter     = 1 << 4
	recipeCodecShift = 5
	recipeFloats     = 1 << 7
)

// Setting returns a setting that has the recipe. It returns false for no compression, and for the recipe of a payload that a
// client has encoded.
func (r Recipe) Setting() (s codec.Setting, found bool) {
	s = codec.Setting{
		Codec: codec.Codec(r &^ recipeFloats >> recipeCodecShift), Level: int(r % recipeFilter),
		Filter: r&recipeFilter != 0, Floats: r&recipeFloats != 0,
	}
	return s, s.Codec != codec.None && s.Check() == nil
}

const blockPageSize = 64

// blockPage holds the blocks with neighbouring ids, so that a large file needs few records.
type blockPage [blockPageSize]Block

// The flags of a block's entry say which fields it has. A field that is left out is the same as in the previous entry,
// except that the payload then follows the previous payload.
const (
	entryHasPlace      = 1 << iota // segment and offset follow
	entryHasPlainSize              // plain size follows
	entryHasCodec                  // codec, filter and recipe follow
	entryHasReferences             // references follow
	entryHasDependants             // dependants follow
	entryHasBases                  // a delta's ranges follow; see deltaCoder
	entryHasDepth                  // a delta's depth, file and number follow
	entryHasSeal                   // a seal follows; this flag alone is in the second byte of the flags
	knownEntryFlags    = 1<<iota - 1
)

func (p *blockPage) encode() []byte {
	var present uint64
	for i := range p {
		if p[i].References > 0 {
			present |= 1 << i
		}
	}
	if present == 0 {
		return nil
	}
	w, last := newValue(0).uint(present), &Block{References: 1}
	var deltas deltaCoder
	for i := range p {
		b := &p[i]
		if b.References == 0 {
			continue
		}
		flagsAt := len(w)
		if b.Seal == last.Seal {
			w = w.uint(0)
		} else {
			w = w.uint(entryHasSeal).seal(b.Seal)
		}
		if b.Segment != last.Segment || b.Offset != last.Offset+last.Extent() {
			w[flagsAt] |= entryHasPlace
			w = w.int(int64(b.Segment - last.Segment)).size(b.Offset)
		}
		if b.PlainSize != last.PlainSize {
			w[flagsAt] |= entryHasPlainSize
			w = w.uint(uint64(b.PlainSize))
		}
		if b.Codec != last.Codec || b.Filter != last.Filter || b.Recipe != last.Recipe {
			w[flagsAt] |= entryHasCodec
			w = w.uint(uint64(b.Codec)).uint(uint64(b.Filter)).uint(uint64(b.Recipe))
		}
		if b.References != last.References {
			w[flagsAt] |= entryHasReferences
			w = w.uint(b.References)
		}
		if b.Dependants != last.Dependants {
			w[flagsAt] |= entryHasDependants
			w = w.uint(b.Dependants)
		}
		if b.Codec == codec.Delta {
			var flags byte
			w, flags = deltas.encode(w, b, i)
			w[flagsAt] |= flags
		}
		w, last = w.uint(uint64(b.StoredSize)).checksum(b.StoredSum).checksum(b.PlainSum), b
	}
	return w
}

func (p *blockPage) decode(c change) error {
	d := decodeValue(c.value)
	if err := p.decodeEntries(c.key, d); err != nil {
		return err
	}
	return d.finish(c.key)
}

// decodeEntries fails only for an entry that this binary does not know. The decoder remembers a malformed one.
func (p *blockPage) decodeEntries(k key, d *decoder) error {
	*p = blockPage{}
	b := Block{References: 1}
	var deltas deltaCoder
	present := d.uint()
	for i := range p {
		if present>>i&1 == 0 {
			continue
		}
		flags := d.uint()
		if flags&^knownEntryFlags != 0 {
			// The flag may announce a field, so nothing after it can be decoded.
			return unknownIn(k, fmt.Sprintf("the block flags %#x", flags&^knownEntryFlags))
		}
		b.Offset += b.Extent()
		if flags&entryHasSeal != 0 {
			b.Seal = d.seal()
		}
		if flags&entryHasPlace != 0 {
			b.Segment, b.Offset = b.Segment+uint64(d.int()), int64(d.upTo(1<<40))
		}
		if flags&entryHasPlainSize != 0 {
			b.PlainSize = uint32(d.upTo(codec.MaxBlockSize))
		}
		if flags&entryHasCodec != 0 {
			b.Codec, b.Filter, b.Recipe = codec.Codec(d.upTo(255)), codec.Filter(d.upTo(255)), Recipe(d.upTo(255))
			if !knowsEncoding(b) {
				return unknownIn(k, fmt.Sprintf("codec %d with filter %d", b.Codec, b.Filter))
			}
		}
		if flags&entryHasReferences != 0 {
			b.References = d.uint()
		}
		if flags&entryHasDependants != 0 {
			b.Dependants = d.uint()
		}
		// The fields of a delta go straight into the page, so that b does not pass them on to the next entry.
		entry := &p[i]
		*entry = b
		if b.Codec == codec.Delta {
			deltas.decode(d, flags, entry, i)
		} else {
			d.require(flags&(entryHasBases|entryHasDepth) == 0)
		}
		b.StoredSize = uint32(d.upTo(uint64(b.PlainSize)))
		entry.StoredSize, entry.StoredSum, entry.PlainSum = b.StoredSize, d.checksum(), d.checksum()
		d.require(b.References > 0 && b.StoredSize > 0 && entry.hasValidLinks())
	}
	return nil
}

// decodeBlockPage may skip an unknown optional field, which follows all entries. It never skips an unknown entry.
func (r Reader) decodeBlockPage(c change, p *blockPage) error {
	d := decodeValue(c.value)
	if err := p.decodeEntries(c.key, d); err != nil {
		return err
	}
	return r.skipUnknown(d.finish(c.key))
}

func knowsEncoding(b Block) bool {
	if b.Codec == codec.Float || b.Codec == codec.Delta {
		return b.Filter == codec.NoFilter
	}
	knowsCodec := codec.Setting{Codec: b.Codec, Level: codec.MinLevel}.Check() == nil
	return knowsCodec && (b.Filter == codec.NoFilter || b.Filter == codec.TwoPlanes || b.Filter == codec.FourPlanes)
}

// Blocks lists the blocks with ids from first to last.
func (r Reader) Blocks(first, last BlockID, each func(BlockID, Block) error) error {
	return r.blocksOf(tableBlocks, first, last, each)
}

func (r Reader) blocksOf(table key, first, last BlockID, each func(BlockID, Block) error) error {
	var page blockPage
	return r.scanNumbered(table, uint64(first/blockPageSize), uint64(last/blockPageSize), func(number uint64, c change) error {
		err := r.decodeBlockPage(c, &page)
		for i := 0; i < len(page) && err == nil; i++ {
			if id := BlockID(number*blockPageSize) + BlockID(i); page[i].References > 0 && id >= first && id <= last {
				err = each(id, page[i])
			}
		}
		return err
	})
}

// BlockTable reads and changes block records, and caches the pages that it has read. It does not see later changes to
// those pages, so use it for one request or commit only, and from one goroutine.
type BlockTable struct {
	reader  Reader
	table   key
	batch   *Batch
	pages   map[BlockID]*blockPage
	changed map[BlockID]bool
}

const maxCachedPages = 1024

// BlockTable returns a table for reading.
func (r Reader) BlockTable() *BlockTable {
	return &BlockTable{reader: r, table: tableBlocks, pages: map[BlockID]*blockPage{}}
}

// BlockTable returns a table whose changes go into the batch.
func (b *Batch) BlockTable() *BlockTable {
	t := b.index.BlockTable()
	t.batch, t.changed = b, map[BlockID]bool{}
	return t
}

func (t *BlockTable) slot(id BlockID) (*Block, error) {
	number := id / blockPageSize
	page := t.pages[number]
	if page == nil {
		if len(t.pages) >= maxCachedPages {
			t.Save()
			clear(t.pages)
			if t.batch != nil {
				t.batch.dropReplaced()
			}
		}
		var err error
		if page, err = t.readPage(number); err != nil {
			return nil, err
		}
		t.pages[number] = page
	}
	return &page[id%blockPageSize], nil
}

// readPage returns a page that only a table with a batch may change.
func (t *BlockTable) readPage(number BlockID) (*blockPage, error) {
	k := t.table.with(uint64(number))
	value, err := t.reader.get(k)
	switch {
	case value == nil:
		return new(blockPage), err
	case t.batch == nil:
		return t.reader.sharedBlockPage(number, change{k, value})
	}
	page := new(blockPage)
	return page, t.reader.decodeBlockPage(change{k, value}, page)
}

// Find returns a block. If the block does not exist, its References is zero.
func (t *BlockTable) Find(id BlockID) (Block, error) {
	slot, err := t.slot(id)
	if err != nil {
		return Block{}, err
	}
	return *slot, nil
}

// Get returns a block that a block map names. If the block does not exist, the index is damaged.
func (t *BlockTable) Get(id BlockID) (Block, error) {
	b, err := t.Find(id)
	if err == nil && b.References == 0 {
		err = fmt.Errorf("%w: block %d is missing", ErrDamaged, id)
	}
	return b, err
}

// Set changes a block, or removes it if it has no references. It refuses a record with bases or dependants that are out
// of bounds, since the whole page would then be malformed.
func (t *BlockTable) Set(id BlockID, b Block) error {
	if b.References > 0 && !b.hasValidLinks() {
		return fmt.Errorf("%w: block %d would get impossible bases or dependants", ErrDamaged, id)
	}
	slot, err := t.slot(id)
	if err == nil {
		// A table for reading panics at the first of these, and so never changes a page that others share.
		t.changed[id/blockPageSize] = true
		*slot = b
	}
	return err
}

// Save puts the changes into the batch.
func (t *BlockTable) Save() {
	if len(t.changed) == 0 {
		return
	}
	changes := make([]change, 0, len(t.changed))
	for number := range t.changed {
		changes = append(changes, change{t.table.with(uint64(number)), t.pages[number].encode()})
	}
	t.batch.setTogether(changes...)
	clear(t.changed)
}

// Writes the sequences section of a Zstandard block.
#pragma once
#include "zstd_literals.cuh"

// CodedSequence is a sequence with its symbols. It overwrites the Match that it was made from.
struct alignas(8) CodedSequence {
  u16 literal_length, match_length;
  u32 offset_value : 18, literal_symbol : 6, match_symbol : 6;

  DEVICE u32 symbol(Field field) const {
    return field == kLiteralLength ? literal_symbol : field == kOffset ? highest_bit(offset_value) : match_symbol;
  }
};

struct SequencesSpace {
  u32 counts[kFields][kMaxFseSymbols];
  u8 extra_bits[kFields][kMaxFseSymbols];
  FseSpace fse[kFields];
  FseEncoder tables[kFields];
  TableMode modes[kFields];
  Description descriptions[kFields];
  u16 entries[kFields][kMatchThreads + 1];  // the states with which each thread starts
};

DEVICE u32 length_symbol(Field field, u32 value) {
  const FieldFormat& format = kFieldFormats[field];
  return value < sizeof format.symbol_of ? format.symbol_of[value] : format.symbols - 1 - 16 + highest_bit(value);
}

// Turns the matches into coded sequences, counts their symbols, and gathers the literals. Returns the number of
// literals.
//
// The decoder keeps three recent offsets, which seems to need a serial pass. But the first is simply the previous
// match's offset. The second is the value that the first had before it last changed. The third is the value that the
// second had when a match last used neither of the two. So two scans for the latest such event find the recent offsets
// of all matches in parallel.
DEVICE u32 code_sequences(Text text, Match* matches, u32 count, u8* literals, SequencesSpace& space, ScanSpace& scan) {
  u32 me = thread_index();
  if (me < kFields * kMaxFseSymbols) {
    u32 field = me / kMaxFseSymbols, symbol = me % kMaxFseSymbols;
    space.counts[field][symbol] = 0, space.extra_bits[field][symbol] = kFieldFormats[field].extra_bits[symbol];
  }
  Match carried{0, 1, 0};
  u32 carried_second = 4, carried_third = 8, gathered = 0;
  auto latest = [&](bool happens, u32 value, u32& carry) {
    Scanned event = block_scan<Max, kMatchThreads>(scan, happens ? (me + 1) << 16 | value : 0);
    u32 before = event.before ? u16(event.before) : carry;
    carry = event.total ? u16(event.total) : carry;
    return before;
  };

  NO_UNROLL for (u32 tile = 0; tile < count; tile += kMatchThreads) {
    bool exists = tile + me < count;
    Match previous = me && exists ? matches[tile + me - 1] : carried, match = exists ? matches[tile + me] : carried;
    carried = matches[min(tile + kMatchThreads, count) - 1];
    u32 run = exists ? match.start - previous.end : 0, offset = match.offset, first = previous.offset;

    // A sequence without literals cannot refer to the first recent offset, and the codes of the other two drop by one.
    bool moves = exists && (offset != first || run == 0);
    u32 second = latest(moves, first, carried_second);
    u32 third = latest(moves && offset != second, second, carried_third);
    u32 value = !moves                            ? 1
                : offset == second                ? 1 + (run > 0)
                : offset == third                 ? 2 + (run > 0)
                : offset == first - 1 && run == 0 ? 3
                                                  : offset + 3;

    Scanned place = block_scan<Add, kMatchThreads>(scan, run);
    copy_literals(text, previous.end, run, literals, gathered + place.before);
    gathered += place.total;
    if (exists) {
      u32 length = match.end - match.start - kZstdMinMatch;
      CodedSequence coded{u16(run), u16(length), value, length_symbol(kLiteralLength, run),
                          length_symbol(kMatchLength, length)};
      reinterpret_cast<CodedSequence*>(matches)[tile + me] = coded;
      UNROLL for (u32 field = 0; field < kFields; field++)
          atomic_add(&space.counts[field][coded.symbol(Field(field))], 1);
    }
  }
  for (u32 i = me; i < text.length - carried.end; i += kMatchThreads)
    literals[gathered + i] = text.byte(carried.end + i);
  barrier();
  return gathered + text.length - carried.end;
}

// Builds a field's FSE table in the cheapest mode: a single symbol, the predefined table, or a table fitted to the
// block. A `smaller` table has at most half the cells that the format allows. One whole warp must call it.
DEVICE void make_table(Field field, u32 count, bool smaller, SequencesSpace& space) {
  const FieldFormat& format = kFieldFormats[field];
  const u32* counts = space.counts[field];
  FseSpace& fse = space.fse[field];
  Description& description = space.descriptions[field];
  u32 lane = lane_index(), low = ballot(counts[lane]), high = ballot(counts[kWarp + lane]);
  u32 distinct = bit_count(low) + bit_count(high), log = 0, size = 1;
  TableMode mode = kRleTable;
  description.clear();

  if (distinct == 1) {
    u32 only = trailing_zeros64(low | u64(high) << 32);
    fse.give_all_to(only);
    if (lane == 0) description.bytes[0] = only;
  } else {
    mode = kDescribedTable;
    // A small alphabet gains nothing from a large table, and its states would converge slowly in find_entry_states.
    log = min(max(highest_bit(count) - 1, highest_bit(distinct) + 1), highest_bit(distinct) + 6);
    log = min(max(log, 5), format.max_log - smaller);
    fit_fse(counts, count, log, fse);
    if (lane == 0) {
      BitWriter out(description.bytes, 0);
      describe_fse(fse, log, out);
      out.finish();
      size = divide_up(out.position(description.bytes), 8);
    }
    size = shuffle(size, 0);
    u32 fitted = 8 * size + fse_cost(counts, log, [&](u32 symbol) { return fse.cells(symbol); });
    auto predefined = [&](u32 symbol) { return format.predefined[symbol] < 0 ? 1 : format.predefined[symbol]; };
    if (fse_cost(counts, format.predefined_log, predefined) <= fitted) {
      warp_barrier();
      fse.predefine(field);
      mode = kPredefinedTable, log = format.predefined_log, size = 0;
    }
  }
  if (lane == 0) space.modes[field] = mode, description.size = size;
  space.tables[field].build(fse, log);
}

// Shares divides the sequences among the threads. They are written in reverse order, `each` by every thread, so a
// thread handles those from end(thread) - 1 down to stop(thread).
struct Shares {
  u32 count, each;

  DEVICE u32 end(u32 thread) const { return saturating_sub(count, thread * each); }
  DEVICE u32 stop(u32 thread) const { return end(thread + 1); }
};

// Finds the FSE states with which each thread starts. `symbols` must have one byte for each field of each sequence.
//
// FSE encoding is serial, but different start states converge, because each step shifts bits out. That takes up to a
// few hundred symbols. So each thread steps one field through a few shares from a guessed state. It then repeats from
// its neighbour's end state, until no thread's start state changes.
DEVICE void find_entry_states(const CodedSequence* sequences, Shares shares, u8* symbols, SequencesSpace& space) {
  constexpr u32 kSharesEach = 4, kThreadsPerField = kMatchThreads / kSharesEach;
  static_assert(kFields * kMaxMatches <= kMaxBlock);
  u32 count = shares.count;
  for (u32 i = thread_index(); i < count; i += kMatchThreads) {
    CodedSequence s = sequences[count - 1 - i];
    UNROLL for (u32 field = 0; field < kFields; field++) symbols[field * count + i] = s.symbol(Field(field));
  }
  barrier();

  u32 field = min(thread_index() / kThreadsPerField, kFields - 1),
      first = thread_index() % kThreadsPerField * kSharesEach;
  const FseEncoder& table = space.tables[field];
  u16* entries = space.entries[field] + first;
  u32 begin = field * count + first * shares.each;
  bool active = thread_index() < kFields * kThreadsPerField && shares.end(first) > 0;
  bool has_successor = active && shares.end(first + kSharesEach) > 0;
  u32 entry = table.before(symbols[active ? begin : field * count]);
  if (active && first == 0) entries[0] = entry;
  BitCounter ignored;
  for (bool changed = has_successor; barrier_any(changed);) {
    if (changed) {
      // Most of the time goes to waiting for one state after another, so the loop loads four steps ahead of them.
      u32 state = entry;
      NO_UNROLL for (u32 at = begin; at < begin + kSharesEach * shares.each; at += kSharesEach) {
        u32 four = Bits{reinterpret_cast<u32*>(symbols)}.peek32(8 * at);
        UNROLL for (u32 i = 0; i < kSharesEach; i++) state = table.step(state, u8(four >> 8 * i), ignored);
      }
      entries[kSharesEach] = state;
    }
    barrier();
    changed = has_successor && entries[0] != entry;
    if (active) entry = entries[0];
  }
  NO_UNROLL for (u32 share = 1; active && share < kSharesEach && shares.end(first + share) > 0; share++) {
    for (u32 i = 0; i < shares.each; i++) entry = table.step(entry, symbols[begin++], ignored);
    entries[share] = entry;
  }
  barrier();
}

// Writes this thread's share of the sequences.
template <class Writer>
DEVICE void put_sequences(const CodedSequence* sequences, Shares shares, const SequencesSpace& space, Writer& out) {
  u32 me = thread_index(), states[kFields];
  UNROLL for (u32 field = 0; field < kFields; field++) states[field] = space.entries[field][me];
  NO_UNROLL for (u32 i = shares.end(me); i-- > shares.stop(me);) {
    CodedSequence s = sequences[i];
    auto step = [&](Field field) {
      const FseEncoder& table = space.tables[field];
      states[field] =
          i == shares.count - 1 ? table.start(s.symbol(field)) : table.step(states[field], s.symbol(field), out);
    };
    step(kOffset), step(kMatchLength), step(kLiteralLength);
    // Each base is a multiple of the size of its range, so the extra bits are simply the value's low bits.
    auto extra = [&](u32 value, u32 bits) { out.put(low_bits(value, bits), bits); };
    extra(s.literal_length, space.extra_bits[kLiteralLength][s.literal_symbol]);
    extra(s.match_length, space.extra_bits[kMatchLength][s.match_symbol]);
    extra(s.offset_value, s.symbol(kOffset));
    if (i == 0) {
      auto finish = [&](Field field) { space.tables[field].end(states[field], out); };
      finish(kMatchLength), finish(kOffset), finish(kLiteralLength);
      out.put(1, 1);
    }
  }
}

// Writes the section and returns its end. If the end would be at or beyond `limit`, it writes nothing.
DEVICE u32 write_sequences(const CodedSequence* sequences, u32 count, u8* out, u32 at, u32 limit, u8* temporary,
                           SequencesSpace& space, ScanSpace& scan) {
  static_assert(kMaxMatches < 0x7F00, "more would need a count of three bytes");
  if (count == 0) return at + 1;
  u32 me = thread_index();
  Shares shares{count, divide_up(count, kMatchThreads)};
  // `temporary` held the literals, so all threads must have finished with them.
  barrier();
  find_entry_states(sequences, shares, temporary, space);
  BitCounter counter;
  put_sequences(sequences, shares, space, counter);
  Scanned bits = block_scan<Add, kMatchThreads>(scan, counter.bits);

  u32 count_size = count < 128 ? 1 : 2, stream_at = at + count_size + 1;
  u32 section_end = stream_at + divide_up(bits.total, 8);
  for (const Description& description : space.descriptions) section_end += description.size;
  if (section_end >= limit) return section_end;

  if (me == 0) {
    u32 modes = space.modes[kLiteralLength] << 6 | space.modes[kOffset] << 4 | space.modes[kMatchLength] << 2;
    put_header(out, at, (count < 128 ? count : (128 + count / 256) | count % 256 << 8) | modes << 8 * count_size);
  }
  for (const Description& description : space.descriptions) {
    put_description(out, stream_at, description);
    stream_at += description.size;
  }
  BitWriter writer(out, 8 * stream_at + bits.before);
  put_sequences(sequences, shares, space, writer);
  writer.finish();
  return section_end;
}

// Writes the literals section of a Zstandard block.
#pragma once
#include "fse_encode.cuh"
#include "planes.cuh"

struct LiteralsSpace {
  u32 counts[256];
  u8 lengths[256];
  Code codes[256];
  HuffmanSpace huffman;

  u32 weight_counts[kMaxFseSymbols];
  FseSpace fse;
  FseEncoder weights;
  Description tree;  // empty if the code has no description

  u32 bits_before_stream[5];
};

// Writes up to eight bytes into an output that starts as zeros. One thread calls it.
DEVICE void put_header(u8* out, u32 at, u64 value) {
  BitWriter writer(out, 8 * at);
  writer.put(value, 32), writer.put(value >> 32, 32), writer.finish();
}

// Copies a description into the output. Every thread must call it.
DEVICE void put_description(u8* out, u32 at, const Description& description) {
  if (thread_index() < description.size) put_header(out, at + thread_index(), description.bytes[thread_index()]);
}

// Writes weight(count - 1) down to weight(0) from bit `at` of `out`, and returns the bit at which the stream ends. Two
// FSE states alternate. Each lane takes a few weights and guesses its start states, as in find_entry_states. One whole
// warp must call it.
template <class Weight>
DEVICE u32 put_weights(const FseEncoder& table, u32 count, Weight weight, u8* out, u32 at) {
  u32 lane = lane_index(), each = divide_up(count, kWarp), end = saturating_sub(count, lane * each);
  auto put_mine = [&](u32 states, auto& writer) {
    NO_UNROLL for (u32 i = end; i-- > saturating_sub(end, each);) {
      u32 next = i + 2 >= count ? table.start(weight(i)) : table.step(states >> 16, weight(i), writer);
      states = states << 16 | next;
      if (i == 0) table.end(states >> 16, writer), table.end(next, writer), writer.put(1, 1);
    }
    return states;
  };
  u32 entry = 0x10001 << table.log;
  BitCounter counter;
  for (bool changed = true; ballot(changed);) {
    counter = {};
    u32 handed = shuffle_up(put_mine(entry, counter), 1);
    if ((changed = lane > 0 && end > 0 && handed != entry)) entry = handed;
  }
  u32 through = at + warp_scan_inclusive<Add>(counter.bits);
  BitWriter writer(out, through - counter.bits);
  put_mine(entry, writer);
  writer.finish();
  return shuffle(through, kWarp - 1);
}

// Writes the description of the Huffman code to space.tree. It lists the weights of all symbols but the last, either
// compressed with FSE or as four bits each. One whole warp must call it.
DEVICE void describe_huffman(LiteralsSpace& space) {
  constexpr u32 kMaxDirectWeights = 128, kMaxCompressedBytes = 127;
  u32 lane = lane_index(), max_length = 0, last = 0;
  for (u32 symbol = lane; symbol < 256; symbol += kWarp)
    if (space.lengths[symbol]) max_length = max(max_length, space.lengths[symbol]), last = symbol;
  max_length = warp_total<Max>(max_length), last = warp_total<Max>(last);
  auto weight = [&](u32 symbol) { return space.lengths[symbol] ? max_length + 1 - space.lengths[symbol] : 0; };

  space.weight_counts[lane] = space.weight_counts[kWarp + lane] = 0;
  space.tree.clear();
  for (u32 symbol = lane; symbol < last; symbol += kWarp) atomic_add(&space.weight_counts[weight(symbol)], 1);
  warp_barrier();

  u32 size = 0, direct_size = 1 + divide_up(last, 2);
  if (bit_count(ballot(space.weight_counts[lane])) > 1) {
    u32 log = last < 64 ? kWeightsLog - 1 : kWeightsLog;
    fit_fse(space.weight_counts, last, log, space.fse);
    space.weights.build(space.fse, log);
    if (lane == 0) {
      BitWriter out(space.tree.bytes, 8);
      describe_fse(space.fse, log, out);
      out.finish();
      size = divide_up(out.position(space.tree.bytes), 8);
    }
    size = divide_up(put_weights(space.weights, last, weight, space.tree.bytes, 8 * shuffle(size, 0)), 8);
    warp_barrier();
    if (lane == 0) space.tree.bytes[0] = size - 1;
    if (size - 1 > kMaxCompressedBytes) size = 0;
  }
  if (last <= kMaxDirectWeights && (size == 0 || direct_size <= size)) {
    warp_barrier();
    size = direct_size;
    for (u32 i = lane; i < size; i += kWarp)
      space.tree.bytes[i] = i == 0 ? 127 + last : weight(2 * i - 2) << 4 | (2 * i - 1 < last ? weight(2 * i - 1) : 0);
  }
  if (lane == 0) space.tree.size = size;
}

// LiteralsWriter writes one literals section. Every thread must call each of its methods.
class LiteralsWriter {
 public:
  DEVICE LiteralsWriter(Plane literals, LiteralsSpace& space) : literals_(literals), space_(space) {}

  // Builds a Huffman code if one is useful, and returns whether it did. If so, one warp must call describe_huffman, and
  // a barrier must follow, before write is called.
  DEVICE bool make_code() {
    constexpr u32 kMinCodedLiterals = 24;
    u32 me = thread_index();
    if (me < 256) space_.counts[me] = 0;
    barrier();
    for (u32 i = me; i < literals_.length; i += kMatchThreads) atomic_add(&space_.counts[literals_[i]], 1);
    barrier();
    distinct_ = barrier_count(me < 256 && space_.counts[me]);
    if (!(coded_ = distinct_ > 1 && literals_.length >= kMinCodedLiterals)) return false;
    huffman_lengths<kZstdMaxCodeLength>(space_.counts, 256, space_.huffman, space_.lengths);
    // The last warps assign the codes, because the first warps go on to build the FSE tables.
    if (u32 symbol = kMatchThreads - 1 - me; symbol < 256)
      space_.codes[symbol] = {canonical_code(space_.lengths, 256, symbol, CodeOrder::kLongFirst) |
                              u32(space_.lengths[symbol]) << 16};
    return true;
  }

  // Writes the section and returns its end. If the end would be at or beyond `limit`, it writes nothing.
  DEVICE u32 write(u8* out, u32 at, u32 limit, ScanSpace& scan) const {
    u32 count = literals_.length, header = count < 32 ? 1 : count < 4096 ? 2 : 3;
    if (coded_ && space_.tree.size) {
      // A Huffman code that saves less than 1/64 is not worth the time to decode it.
      u32 worthwhile = at + header + count - count / 64;
      if (u32 end = write_coded(out, at, min(limit, worthwhile), scan); end < worthwhile) return end;
    }
    bool all_same = distinct_ == 1;
    u32 stored = all_same ? 1 : count, end = at + header + stored;
    if (end >= limit) return end;
    u32 format = header == 1 ? count << 3 : count << 4 | (header == 2 ? 1 : 3) << 2;
    if (thread_index() == 0) put_header(out, at, format | (all_same ? kRleLiterals : kRawLiterals));
    for (u32 first = 4 * thread_index(); first < stored; first += 4 * kMatchThreads) {
      BitWriter writer(out, 8 * (at + header + first));
      for (u32 i = first; i < min(first + 4, stored); i++) writer.put(literals_[i], 8);
      writer.finish();
    }
    return end;
  }

 private:
  // Each stream holds its literals in reverse order, and ends in a 1 bit. Each thread writes a piece of one stream.
  DEVICE u32 write_coded(u8* out, u32 at, u32 limit, ScanSpace& scan) const {
    u32 count = literals_.length, streams = count < 1024 ? 1 : 4, threads = kMatchThreads / streams;
    u32 stream = thread_index() / threads, nth = thread_index() % threads, per_stream = divide_up(count, streams);
    u32 first = stream * per_stream, length = min(per_stream, count - first), piece = divide_up(length, threads) | 1;
    auto put_mine = [&](auto& writer) {
      for (u32 i = saturating_sub(length, nth * piece), stop = saturating_sub(i, piece); i > stop; i--) {
        Code code = space_.codes[literals_[first + i - 1]];
        writer.put(code.bits(), code.length());
      }
      if (nth == threads - 1) writer.put(1, 1);
    };
    BitCounter counter;
    put_mine(counter);
    Scanned bits = block_scan<Add, kMatchThreads>(scan, counter.bits);
    if (nth == 0) space_.bits_before_stream[stream] = bits.before;
    if (thread_index() == 0) space_.bits_before_stream[streams] = bits.total;
    barrier();

    u32 size_bits = streams == 1 ? 10 : count < 16384 ? 14 : 18, header = (4 + 2 * size_bits) / 8;
    u32 jump_table_at = at + header + space_.tree.size, end = jump_table_at + 2 * (streams - 1), my_stream_at = 0;
    u64 jump_table = 0;
    for (u32 s = 0; s < streams; s++) {
      u32 size = divide_up(space_.bits_before_stream[s + 1] - space_.bits_before_stream[s], 8);
      if (s == stream) my_stream_at = end;
      if (s + 1 < streams) jump_table |= u64(size) << 16 * s;
      end += size;
    }
    if (end >= limit) return end;

    if (thread_index() == 0) {
      u64 sizes = count | u64(end - at - header) << size_bits;
      put_header(out, at, kHuffmanLiterals | (streams == 1 ? 0 : size_bits == 14 ? 2 : 3) << 2 | sizes << 4);
      put_header(out, jump_table_at, jump_table);
    }
    put_description(out, at + header, space_.tree);
    BitWriter writer(out, 8 * my_stream_at + bits.before - space_.bits_before_stream[stream]);
    put_mine(writer);
    writer.finish();
    return end;
  }

  Plane literals_;
  LiteralsSpace& space_;
  u32 distinct_;
  bool coded_;
};

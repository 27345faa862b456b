// Decodes a raw DEFLATE stream from any encoder. Invalid input is reported, and never causes an out-of-bounds access.
//
// A token is a literal, or a length with its distance. A stream does not say where its tokens start, but a decoder that
// starts at a wrong bit nearly always falls into step after a few of them. So each thread takes a stripe of the bits,
// guesses its first token by starting a little earlier, and counts what its tokens produce. It repeats that until its
// start is where the thread before it ended. Prefix sums then tell each thread where its output goes. It reads its
// stripe once more, stores the literals at their final positions, and lists the matches for replay.cuh.
#pragma once
#include "deflate_tables.cuh"
#include "replay.cuh"

struct DeflateDecoder {
  // These sizes are in bits.
  static constexpr u32 kMinStripe = 256, kMaxStripe = 1024, kLeadIn = 192;
  static constexpr u32 kSequences = 3072;
  static_assert(kMaxStripe / 2 < kSequences, "a match takes two bits or more, and one stripe's matches must fit");
  // After this many rounds, the code is taken to be one that does not fall into step.
  static constexpr u32 kPatience = 32;

  // Stop is where a walk ended, and why.
  struct Stop {
    u32 bit : 30;
    u32 block_ends : 1, invalid : 1;

    DEVICE bool is_early() const { return block_ends || invalid; }
  };

  struct Stripe {
    u32 start, end;  // its tokens are those that start in this range of bits
    u32 bytes, matches;
  };

  struct Shared {
    DeflateTables tables;
    SequenceStarts starts;
    union {
      DeflateHeaderSpace header;
      Stop stops[kInflateThreads];
      Sequence sequences[kSequences];
    };
    ReplaySpace replay;
    ScanSpace scan;
    u32 batch_end, batch_matches;
    u32 job_slot;
  };

  Bits stream;
  u32 stream_bits;
  u8* out;
  u32 length;
  Shared& shared;
  u32 bit = 0, produced = 0;

  // Returns whether the stream is valid and produces exactly `length` bytes. Every thread must call it.
  DEVICE bool run() {
    DeflateHeader header{shared.tables, shared.header, shared.scan};
    bool has_fixed_codes = false;
    u32 expected_bits = stream_bits;
    NO_UNROLL for (bool last = false; !last;) {
      if (bit + 3 > stream_bits) return false;
      u32 type = stream.peek(bit + 1, 2);
      last = stream.peek(bit, 1), bit += 3;
      if (type == kStoredBlock) {
        if (!copy_stored_block()) return false;
        continue;
      }
      if (type == kFixedBlock ? !has_fixed_codes && !header.use_fixed_codes()
                              : type != kDynamicBlock || !header.read_codes(stream, bit))
        return false;
      has_fixed_codes = type == kFixedBlock;

      // Work beyond the end of a block is wasted, so each block is expected to be about as long as the one before.
      u32 block_start = bit;
      if (!decode_block(last ? stream_bits : expected_bits)) return false;
      expected_bits = (bit - block_start) * 5 / 4;
    }
    return divide_up(bit, 8) == stream_bits / 8 && produced == length;
  }

  DEVICE bool copy_stored_block() {
    u32 at = divide_up(bit, 8) + 4, sizes = stream.peek32(8 * (at - 4)), size = u16(sizes);
    bit = 8 * (at + size);
    if (size != u16(~sizes >> 16) || bit > stream_bits || size > length - produced) return false;
    for (u32 i = thread_index(); i < size; i += kInflateThreads) out[produced + i] = stream.byte(at + i);
    produced += size;
    return true;
  }

  // Decodes the tokens of a block, one window of the stream at a time. The first window has about `window` bits.
  DEVICE bool decode_block(u32 window) {
    NO_UNROLL for (;; window *= 2) {
      if (bit >= stream_bits) return false;
      window = min(min(max(window, kMinStripe), kMaxStripe * kInflateThreads), stream_bits - bit);
      Stripe mine;
      Stop stop = find_tokens(window, mine);
      if (stop.invalid || stop.bit > stream_bits || !write_tokens(mine)) return false;
      bit = stop.bit;
      if (stop.block_ends) return true;
    }
  }

  // Calls each(cell, bits) for the symbols of the tokens that start in [start, end), where `bits` starts with the
  // symbol's code. A length and its distance take a turn each, so that lanes never wait for each other's matches.
  template <class Each>
  DEVICE Stop walk(u32 start, u32 end, Each each) const {
    if (start >= end) return {start, false, false};
    DeflateCursor cursor(stream, start);
    DeflateCell cell{};
    NO_UNROLL for (bool more = true; more;) {
      u32 bits = cursor.peek();
      cell = shared.tables.find(cell.is(DeflateCell::kLength), bits);
      each(cell, bits);
      cursor.skip(cell.size());
      // With && or || here, the compiler splits the loop in two, and the lanes diverge.
      u32 limit = cell.is(DeflateCell::kLength) ? ~0u : end;
      more = u32(cursor.bit < limit) & u32(!cell.is(DeflateCell::kEnd | DeflateCell::kInvalid));
    }
    return {cursor.bit, cell.is(DeflateCell::kEnd), cell.is(DeflateCell::kInvalid)};
  }

  // Divides the tokens that start in the next `window` bits among the threads, and returns where they stop. The stripes
  // after that stop are empty.
  DEVICE Stop find_tokens(u32 window, Stripe& mine) const {
    u32 me = thread_index(), stripe = max(divide_up(window, kInflateThreads), kMinStripe);
    u32 begin = bit + me * stripe, end = min(begin + stripe, bit + window);
    bool used = begin < end, moved = used;
    mine = {begin, end, 0, 0};
    if (used) {
      Stop guess = walk(begin - min(kLeadIn, me * stripe), begin, [](DeflateCell, u32) {});
      if (!guess.is_early()) mine.start = guess.bit;
    }

    Stop stop{};
    NO_UNROLL for (u32 round = 0;; round++) {
      if (moved) {
        mine.bytes = mine.matches = 0;
        shared.stops[me] = stop = walk(mine.start, end, [&](DeflateCell cell, u32 bits) {
          u32 value = cell.value(bits);
          mine.bytes += cell.is(DeflateCell::kLength) ? value : cell.is(DeflateCell::kLiteral);
          mine.matches += cell.is(DeflateCell::kLength);
        });
      }
      barrier();
      // An early stop may come from a wrong guess, so it says nothing about the next stripe.
      Stop before = used && me > 0 ? shared.stops[me - 1] : Stop{mine.start, false, false};
      moved = !before.is_early() && before.bit != mine.start;

      // The first thread that must move, or that is the last, has only certain stripes before it. The highest rank
      // names that thread, and is odd if it must move.
      bool is_last = stop.is_early() || end == bit + window;
      u32 rank = moved || is_last ? 2 * (kInflateThreads - me) + moved : 0;
      rank = block_scan<Max, kInflateThreads>(shared.scan, rank).total;
      u32 first = kInflateThreads - rank / 2;
      if (rank % 2 == 0) {
        if (me > first) mine = {};
        return shared.stops[first];
      }
      // Each round makes at least one more stripe certain. Once guessing has failed, the other warps stay idle, so the
      // worst case costs about as much as one serial pass.
      moved &= round < kPatience || warp_index() == first / kWarp;
      if (moved) mine.start = before.bit;
    }
  }

  // Writes the output of all stripes, in batches of as many stripes as have room for their sequences.
  DEVICE bool write_tokens(Stripe mine) {
    Scanned position = block_scan<Add, kInflateThreads>(shared.scan, mine.bytes);
    u32 index = block_scan<Add, kInflateThreads>(shared.scan, mine.matches).before;
    if (position.total > length - produced) return false;
    u32 me = thread_index(), at = produced + position.before;

    NO_UNROLL for (u32 done = 0; done < kInflateThreads;) {
      u32 fitting = barrier_count(me < done || index + mine.matches < kSequences);
      if (me == fitting - 1) shared.batch_end = at + mine.bytes, shared.batch_matches = index + mine.matches;
      barrier();
      Range range{produced, shared.batch_end};
      u32 matches = shared.batch_matches;
      shared.starts.clear<kInflateThreads>(range);
      barrier();

      // A sequence starts where a match ends. The last one holds the literals after the last match, if there are any.
      if (me == 0 && matches) shared.starts.mark(range.begin), shared.sequences[matches] = {0, kMaxBlock - 1, 0};
      bool damaged = me >= done && me < fitting && !write_stripe(mine, at, shared.sequences + index, range.end);
      if (barrier_any(damaged)) return false;
      if (matches)
        replay<kInflateThreads>(shared.sequences, shared.starts, out, out, range, shared.replay, shared.scan);
      done = fitting, index -= matches, produced = range.end;
    }
    return true;
  }

  // Stores a stripe's literals, lists its matches, and returns whether their distances are valid.
  DEVICE bool write_stripe(Stripe stripe, u32 at, Sequence* sequence, u32 batch_end) const {
    bool valid = true;
    u32 previous = 0;
    walk(stripe.start, stripe.end, [&](DeflateCell cell, u32 bits) {
      u32 value = cell.value(bits);
      if (cell.is(DeflateCell::kLiteral)) out[at++] = value;
      if (cell.is(DeflateCell::kDistance)) {
        valid &= value <= at;
        *sequence++ = {0, u16(at - 1), u16(value)};
        at += previous;
        if (at < batch_end) shared.starts.mark(at);
      }
      previous = value;
    });
    return valid;
  }
};

DEVICE void deflate_decode_batch(BATCH_ARGUMENTS) {
  auto& shared = shared_memory<DeflateDecoder::Shared>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    if (!should_decode(job, kDeflate)) continue;
    DeflateDecoder decoder{Bits{reinterpret_cast<const u32*>(stored + job.stored_at)}, 8 * job.stored_length,
                           plain + job.plain_at, job.plain_length, shared};
    if (!decoder.run() && thread_index() == 0) job.status = kDamaged;
  }
}

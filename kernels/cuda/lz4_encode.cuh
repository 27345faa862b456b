// The LZ4 block format, written with one thread for each sequence.
#pragma once
#include "matcher.cuh"

struct Lz4Format {
  // The format keeps matches away from the end: none starts in the last 11 bytes, or covers the last 5.
  static DEVICE u32 starts_below(u32 length) { return excess(length, 11); }
  static DEVICE u32 match_limit(u32 length) { return excess(length, 5); }
  static DEVICE u32 gain(u32 length, u32) { return excess(length, kMinMatch - 1); }
  static constexpr u32 kLiteralPrice = 0;
};

DEVICE_TABLE Effort kLz4Efforts[] = {
    {5, 1, 16}, {4, 2, 16}, {4, 3, 16}, {4, 4, 16}, {4, 6, 32}, {4, 8, 32}, {4, 16, 32}, {4, 32, 64}, {4, 64, 128},
};

// A length of 15 or more goes on after the token, in bytes of up to 255.
DEVICE u32 lz4_extension_size(u32 length) { return (length + 240) / 255; }

DEVICE u32 lz4_put_extension(u8* out, u32 at, u32 length) {
  if (length < 15) return at;
  NO_UNROLL for (length -= 15; length >= 255; length -= 255) out[at++] = 255;
  out[at] = length;
  return at + 1;
}

// Each lane copies its own short run; the whole warp copies each long one.
DEVICE void copy_literals(Text text, u32 from, u32 count, u8* out, u32 to) {
  constexpr u32 kShortRun = 12;
  if (count <= kShortRun) {
    NO_UNROLL for (u32 i = 0; i < count; i++) out[to + i] = text.byte(from + i);
  }
  for (u32 waiting = ballot(count > kShortRun); waiting; waiting &= waiting - 1) {
    u32 lane = trailing_zeros(waiting);
    u32 run_from = shuffle(from, lane), run_to = shuffle(to, lane), run_count = shuffle(count, lane);
    for (u32 i = lane_index(); i < run_count; i += kWarp) out[run_to + i] = text.byte(run_from + i);
  }
}

// Returns the size written, or else text.length or more as soon as it is clear that nothing is saved.
DEVICE u32 lz4_put_sequences(Text text, const Match* matches, u32 count, ScanSpace& scan, u8* out) {
  u32 size = 0;
  // The sequence after the last match has only literals.
  for (u32 first = 0; first <= count; first += kMatchThreads) {
    u32 index = first + thread_index(), from = 0, literals = 0, match_code = 0, offset = 0, bytes = 0;
    if (index <= count) {
      from = index ? matches[index - 1].end : 0;
      literals = text.length - from;
      if (index < count) {
        Match match = matches[index];
        literals = match.start - from, match_code = match.end - match.start - kMinMatch, offset = match.offset;
        bytes = 2 + lz4_extension_size(match_code);
      }
      bytes += 1 + lz4_extension_size(literals) + literals;
    }

    Scanned place = block_scan<Add, kMatchThreads>(scan, bytes);
    u32 at = size + place.before;
    size += place.total;
    if (size >= text.length) break;

    if (index <= count) {
      out[at] = min(literals, 15) << 4 | min(match_code, 15);
      at = lz4_put_extension(out, at + 1, literals);
    }
    copy_literals(text, from, literals, out, at);
    if (index < count) {
      at += literals;
      out[at] = offset, out[at + 1] = offset >> 8;
      lz4_put_extension(out, at + 2, match_code);
    }
  }
  barrier();
  return size;
}

// Each block's stored form is shorter than it, so it goes to the same offset of `stored`.
template <class Matcher>
DEVICE void lz4_encode_batch(BATCH_ARGUMENTS) {
  auto& shared = shared_memory<typename Matcher::Shared>();
  auto& mine = reinterpret_cast<typename Matcher::Scratch*>(scratch)[block_index()];
  Links& links = Matcher::links(shared, mine);

  for (JobQueue queue(ticket, count, shared.core.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    Text text = Matcher::load(shared, plain + job.plain_at, job.plain_length);
    u32 found = find_matches<Lz4Format>(text, kLz4Efforts[job.level - 1], shared.core, links, mine.matches);
    u8* assembled = reinterpret_cast<u8*>(&links);
    u32 size = lz4_put_sequences(text, mine.matches, found, shared.core.scan, assembled);
    if (size >= text.length) size = 0;
    copy_aligned<kMatchThreads>(stored + job.plain_at, assembled, size);
    if (thread_index() == 0) job.stored_length = size, job.status = size ? kDone : kNotSmaller;
  }
}

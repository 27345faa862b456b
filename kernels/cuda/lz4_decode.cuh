// Decodes any LZ4 block, whoever wrote it, and is safe on any bytes.
//
// Only a serial walk can tell which bytes are tokens. To make that walk short, every byte is first read as if
// it were one, and each stripe works out, backwards, where a walk from each of its bytes would leave it. One
// thread then hops from stripe to stripe, after which all stripes can be read at once.
#pragma once
#include "replay.cuh"

constexpr u32 kLz4Threads = 512;
constexpr u32 kLz4MinMatch = 4;
constexpr u32 kLz4Stripe = 68;  // an odd number of words, so that neighbouring threads use different banks
constexpr u32 kLz4Window = kLz4Stripe * kLz4Threads;

struct Lz4DecodeShared {
  SequenceStarts starts;
  union {
    struct {
      u8 leap[kLz4Window];  // how far a walk gets from here; zero where the token must be read in full
      u8 entry[kLz4Threads];
    };
    ReplaySpace replay;
  };
  ScanSpace scan;
  u32 next_token;
  u32 job_slot;
};

struct Lz4DecodeScratch {
  Sequence sequences[kMaxBlock / kLz4MinMatch + 1];
};

struct Lz4Token {
  u32 literals_at, literals, match_length;
  u32 next;  // the stream's length after the last token, and more than that after a damaged one
};

struct Lz4Stream {
  const u8* bytes;
  u32 length;

  // Leaves `at` beyond the stream if the extension is cut short, or longer than any block needs.
  DEVICE u32 extend(u32 value, u32& at) const {
    if (value < 15) return value;
    NO_UNROLL while (at < length && value <= kMaxBlock) {
      u32 more = bytes[at++];
      value += more;
      if (more != 255) return value;
    }
    at = length + 1;
    return 0;
  }

  DEVICE Lz4Token token(u32 at) const {
    u32 code = bytes[at++];
    Lz4Token token;
    token.literals = extend(code >> 4, at);
    token.literals_at = at;
    token.match_length = 0;
    at += token.literals;
    if (at < length) {
      at += 2;
      token.match_length = extend(code & 15, at) + kLz4MinMatch;
      if (at == length) at++;  // a block ends in literals
    }
    token.next = at;
    return token;
  }

  // The distance to the next token, or zero if it is far, or the last, or has a long extension.
  DEVICE u32 short_step(u32 at) const {
    u32 code = bytes[at], step = 3 + (code >> 4);
    if (code >= 0xF0) step += 1 + bytes[at + 1];
    if ((code & 15) == 15) step += at + step < length && bytes[at + step] != 255 ? 1 : 255;
    return step <= 255 - kLz4Stripe && at + step < length ? step : 0;
  }
};

// Returns where the first token of this thread's stripe lies: beyond the stripe if it has none.
DEVICE u32 lz4_find_tokens(Lz4Stream stream, u32 window, Lz4DecodeShared& shared) {
  u32 size = min(kLz4Window, stream.length - window), begin = thread_index() * kLz4Stripe;
  for (u32 i = thread_index(); i < size; i += kLz4Threads) shared.leap[i] = stream.short_step(window + i);
  shared.entry[thread_index()] = kLz4Stripe;
  barrier();

  u8* leap = shared.leap + begin;
  for (u32 i = min(kLz4Stripe, excess(size, begin)); i-- > 0;) {
    u32 step = leap[i];
    if (step && i + step < kLz4Stripe) leap[i] = step + leap[i + step];
  }
  barrier();

  if (thread_index() == 0) {
    u32 at = shared.next_token - window, last_stripe = ~0u;
    while (at < size) {
      u32 step = shared.leap[at], stripe = at / kLz4Stripe;
      if (stripe != last_stripe) shared.entry[stripe] = at - stripe * kLz4Stripe;
      last_stripe = stripe;
      at = step ? at + step : stream.token(window + at).next - window;
    }
    shared.next_token = window + at;
  }
  barrier();
  return window + begin + shared.entry[thread_index()];
}

// Lists the stream's sequences, and returns whether they make exactly `length` bytes.
DEVICE bool lz4_list_sequences(Lz4Stream stream, u32 length, Lz4DecodeShared& shared, Sequence* sequences) {
  shared.starts.clear<kLz4Threads>({0, length});
  if (thread_index() == 0) shared.next_token = 0;
  u32 made = 0, listed = 0;

  for (u32 window = 0; window < stream.length; window += kLz4Window) {
    u32 entry = lz4_find_tokens(stream, window, shared);
    u32 stop = min(window + (thread_index() + 1) * kLz4Stripe, stream.length);

    u32 bytes = 0, count = 0;
    bool damaged = false;
    for (u32 at = entry; at < stop;) {
      Lz4Token token = stream.token(at);
      bytes += token.literals + token.match_length, count++, at = token.next;
      damaged |= at > stream.length;
    }
    Scanned position = block_scan<Add, kLz4Threads>(shared.scan, min(bytes, kMaxBlock + 1));
    Scanned index = block_scan<Add, kLz4Threads>(shared.scan, count);
    // All sequences but the last make four bytes or more, so this bounds their number too.
    if (made + position.total > length) return false;

    u32 out = made + position.before;
    Sequence* sequence = sequences + listed + index.before;
    for (u32 at = entry; at < stop && !damaged;) {
      Lz4Token token = stream.token(at);
      u32 match_at = out + token.literals, offset = 0;
      if (token.match_length) {
        const u8* field = stream.bytes + token.literals_at + token.literals;
        offset = field[0] | field[1] << 8;
        damaged = offset == 0 || offset > match_at;
      }
      if (out < length) shared.starts.mark(out);
      *sequence++ = {i32(token.literals_at - out), u16(match_at - 1), u16(offset)};
      out = match_at + token.match_length, at = token.next;
    }
    if (barrier_any(damaged)) return false;
    made += position.total, listed += index.total;
  }
  return stream.length > 0 && made == length;
}

DEVICE void lz4_decode_batch(BATCH_ARGUMENTS) {
  auto& shared = shared_memory<Lz4DecodeShared>();
  Sequence* sequences = reinterpret_cast<Lz4DecodeScratch*>(scratch)[block_index()].sequences;

  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    if (!is_to_decode(job, kLz4)) continue;
    Lz4Stream stream{stored + job.stored_at, job.stored_length};
    u32 length = job.plain_length;
    if (lz4_list_sequences(stream, length, shared, sequences))
      replay<kLz4Threads>(sequences, shared.starts, stream.bytes, plain + job.plain_at, {0, length}, shared.replay,
                          shared.scan);
    else if (thread_index() == 0)
      job.status = kDamaged;
  }
}

// Encodes floats and deltas. All threads survey a block and count its symbols, and one warp then writes the payload.
//
// The kernel runs twice on a batch, before and after the encoder of the jobs' own codec. Its first look takes the
// blocks that are plainly floats and have no repeats, which that encoder then skips. Its second look takes any other
// block that it can make smaller than that encoder did. In between, Job::stored_sum keeps the size that the first look
// guessed.
#pragma once
#include "float_survey.cuh"
#include "float_tables.cuh"
#include "verify.cuh"

struct FloatTables {
  u32 alone[kFloatSymbols], delta[kMaxContexts][kDeltaSymbols];
  u32 inverses[kFloatSymbols];   // inverse_of each entry of `alone`
  u32 alone_bytes, delta_bytes;  // the sizes of the tables and the words
};

struct FloatEncodeShared {
  union alignas(16) {
    FloatSampleSpace sample;
    RepeatSpace repeats;
    struct {
      FloatTables tables;
      WindowSpace plain, base;
    } coding;
  };
  ScanSpace scan;
  u32 job_slot;
};

struct FloatInput {
  const u8 *bytes, *base;  // `base` may be null
  u32 length;
};

// Fills the tables. Every thread must call it. It ends in a barrier.
DEVICE void make_float_tables(FloatInput in, const FloatLayout& layout, FloatTables& tables) {
  clear_aligned<kFloatThreads>(&tables, sizeof tables);
  barrier();
  auto load = [&](u32 number) { return Stretch::load(in.bytes, layout.lead, number); };
  auto count = [&](u32 number, const Stretch& stretch) {
    for_each_element(layout, in.length, number, [&](u32 word, u32 skip) {
      atomic_add(&tables.alone[layout.split<false>(stretch.at(word, skip), 0).symbol], 1);
    });
    if (!in.base) return;
    Stretch base = Stretch::load(in.base, layout.lead, number);
    for_each_element(layout, in.length, number, [&](u32 word, u32 skip) {
      u32 before = base.at(word, skip);
      atomic_add(&tables.delta[layout.context(before)][layout.split<true>(stretch.at(word, skip), before).symbol], 1);
    });
  };
  for_each_loaded<4>(thread_index(), count_stretches(layout, in.length), kFloatThreads, load, count);
  barrier();
  NO_UNROLL for (u32 i = warp_index(); i <= (in.base ? layout.contexts : 0); i += kFloatThreads / kWarp) {
    u32* table = i == 0 ? tables.alone : tables.delta[i - 1];
    u32 bits = i == 0 ? make_table<false>(table, layout) : make_table<true>(table, layout);
    warp_barrier();
    u32 bytes = bits / 8 + write_table(table, i == 0 ? kFloatSymbols : kDeltaSymbols, nullptr);
    if (lane_index() == 0) atomic_add(i == 0 ? &tables.alone_bytes : &tables.delta_bytes, bytes);
    for (u32 symbol = lane_index(); i == 0 && symbol < kFloatSymbols; symbol += kWarp)
      tables.inverses[symbol] = inverse_of(table[symbol]);
  }
  barrier();
}

// Writes everything before the words, and returns its size. The whole warp must call it.
template <bool Delta>
DEVICE u32 write_float_header(FloatInput in, const FloatLayout& layout, const FloatTables& tables, u8* out) {
  if (lane_index() == 0) {
    out[0] = layout.width / 2 | layout.lead << 2 | (Delta ? 0 : layout.is_signed << 4);
    out[1] = layout.shift;
    if (Delta) out[2] = layout.key_shift, out[3] = layout.lowest_key, out[4] = layout.contexts;
  }
  u32 size = Delta ? 5 : 2 + write_table(tables.alone, kFloatSymbols, out + 2);
  NO_UNROLL for (u32 i = 0; Delta && i < layout.contexts; i++) {
    size += write_table(tables.delta[i], kDeltaSymbols, out + size);
  }
  u32 loose = layout.loose_bytes(in.length), padded = loose + (size + loose) % 2;
  if (lane_index() < padded)
    out[size + lane_index()] = lane_index() < loose ? in.bytes[layout.place_of_loose(lane_index(), in.length)] : 0;
  return size + padded;
}

// The encoder gives up when it has less room than this, which the next rows and the states might need.
constexpr u32 kSpareBytes = kRowsAtOnce * kMaxRowBytes + kStateBytes;

// Writes the words and the states after `size` bytes. Returns the size of the payload, or zero if it would not be
// shorter than the block. rANS encodes in the reverse order of decoding. The whole warp must call it.
template <bool Delta, u32 Steps>
DEVICE u32 write_float_rows(FloatInput in, const FloatLayout& layout, FloatEncodeShared& shared, u8* out, u32 size) {
  constexpr u32 kGroup = kRowsAtOnce * kWarp;
  const FloatTables& tables = shared.coding.tables;
  Window<true> elements(in.bytes, shared.coding.plain, in.length);
  Window<true> bases(Delta ? in.base : in.bytes, shared.coding.base, in.length);
  u32 count = layout.elements(in.length), state = kLowestState, lane = lane_index();

  NO_UNROLL for (i32 first = (count - 1) / kGroup * kGroup; first >= 0; first -= kGroup) {
    if (size + kSpareBytes >= in.length) return 0;
    elements.reach(layout.place_of(first));
    if (Delta) bases.reach(layout.place_of(first));

    // One warp alone runs this loop, so its time is the sum of its waits. It first looks up all rows together.
    struct {
      u32 entry, inverse, raw, bits;
    } rows[kRowsAtOnce];
    UNROLL for (u32 row = 0; row < kRowsAtOnce; row++) {
      u32 mine = first + row * kWarp + lane, at = layout.place_of(mine), before = Delta ? bases.word_at(at) : 0;
      auto [symbol, raw] = layout.split<Delta>(elements.word_at(at), before);
      u32 entry = Delta ? tables.delta[layout.context(before)][symbol] : tables.alone[symbol];
      rows[row] = {entry, Delta ? inverse_of(entry) : tables.inverses[symbol], raw, layout.raw_bits<Delta>(symbol)};
      // A lane without an element codes a symbol that is certain, which leaves its state as it is.
      if (mine >= count) rows[row] = {kSlots << 16, 0, 0, 0};
    }

    // A lane's state does not depend on the other lanes. So it then encodes all the rows, and only notes its words.
    u32 words[kRowsAtOnce * Steps], spilling[kRowsAtOnce * Steps], step = 0;
    auto spill_if = [&](bool is_full) {
      words[step] = state, spilling[step++] = ballot(is_full);
      state = is_full ? state >> 16 : state;
    };
    auto put_bits = [&](u32 value, u32 bits) {
      spill_if(state > ~0u >> bits);
      state = state << bits | value;
    };
    UNROLL for (i32 row = kRowsAtOnce - 1; row >= 0; row--) {
      auto [entry, inverse, raw, bits] = rows[row];
      if (Steps == 3) put_bits(raw >> 16, saturating_sub(bits, 16));
      put_bits(u16(raw), min(bits, 16));
      u32 frequency = frequency_of(entry);
      spill_if(state > (frequency << (32 - kSlotBits)) - 1);
      u32 quotient = u64(state) * inverse >> 32;
      quotient += state - quotient * frequency >= frequency;
      state += quotient * (kSlots - frequency) + u16(entry);
    }

    // With their places computed beforehand, the stores need no branches.
    u32 places[kRowsAtOnce * Steps];
    UNROLL for (u32 i = 0; i < kRowsAtOnce * Steps; i++) {
      places[i] = computed_here(size + 2 * bit_count(low_bits(spilling[i], lane)));
      size += 2 * bit_count(spilling[i]);
    }
    UNROLL for (u32 i = 0; i < kRowsAtOnce * Steps; i++) {
      if (spilling[i] >> lane & 1) *reinterpret_cast<u16*>(out + places[i]) = words[i];
    }
  }
  u16* states = reinterpret_cast<u16*>(out + size) + 2 * lane_index();
  states[0] = state, states[1] = state >> 16;
  return size + kStateBytes;
}

template <bool Delta>
DEVICE u32 write_floats(FloatInput in, const FloatLayout& layout, FloatEncodeShared& shared, u8* out) {
  u32 size = write_float_header<Delta>(in, layout, shared.coding.tables, out);
  // Only elements of four bytes can have over 16 raw bits, and so need the third step.
  return layout.width == 4 ? write_float_rows<Delta, 3>(in, layout, shared, out, size)
                           : write_float_rows<Delta, 2>(in, layout, shared, out, size);
}

// Encodes one job, if this look should take it. Every thread must call it.
DEVICE void encode_floats(Job& job, FloatInput in, u32 size_to_beat, bool first_look, FloatEncodeShared& shared,
                          u8* out) {
  // The choice of warp varies, so that those of neighbouring thread blocks use different warp schedulers.
  u32 writer = (block_index() * 2654435761u >> 30) % (kFloatThreads / kWarp);
  auto finish = [&](Codec codec, u32 size) {
    if (thread_index() == writer * kWarp)
      job.codec = codec, job.stored_length = size, job.planes = 0, job.status = size ? kDone : kNotSmaller;
  };
  if (first_look && in.base && in.length > 1 &&
      !barrier_any(my_share_differs<kFloatThreads>(in.bytes, in.base, in.length))) {
    if (thread_index() == 0) out[0] = kEqualsBase;
    return finish(kDelta, 1);
  }
  if (in.length < kMinFloatBytes) return;

  auto [layout, guessed, planes] = guess_floats(in.bytes, in.length, shared.sample);
  if (first_look && thread_index() == 0) job.stored_sum = guessed;
  if (first_look && (guessed >= in.length - in.length / 50 || guessed + kStateBytes > planes + planes / 32)) return;
  if (in.base) choose_contexts(layout, shared.sample, shared.scan);
  if (!survey_elements(in.bytes, in.length, layout, first_look ? in.length / 128 : ~0u, shared.repeats, shared.scan))
    return;

  FloatTables& tables = shared.coding.tables;
  make_float_tables(in, layout, tables);
  // A delta also needs a longer record, and its reader needs the base.
  constexpr u32 kHeaderBytes = 12, kDeltaPenalty = 32;
  bool as_delta = in.base && tables.delta_bytes + kDeltaPenalty < tables.alone_bytes;
  u32 expected = kHeaderBytes + kStateBytes + (as_delta ? tables.delta_bytes : tables.alone_bytes);
  if (expected >= size_to_beat || expected + kSpareBytes >= in.length) return;
  if (warp_index() != writer) return;
  finish(as_delta ? kDelta : kFloat,
         as_delta ? write_floats<true>(in, layout, shared, out) : write_floats<false>(in, layout, shared, out));
}

// Writes each payload at its block's own offset in `stored`. `scratch` holds the base bytes, at the same offsets.
DEVICE void float_encode_batch(BATCH_ARGUMENTS) {
  auto& shared = shared_memory<FloatEncodeShared>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    const Job given = job;
    if (barrier_any(given.status == kAllZeros || is_float(given.codec) || !(given.flags & kMayUseFloats))) continue;
    if (thread_index() == 0) job.flags = given.flags | kHadFirstLook;
    FloatInput in{plain + given.plain_at, given.flags & kHasBase ? scratch + given.plain_at : nullptr,
                  given.plain_length};
    bool first_look = !(given.flags & kHadFirstLook);
    u32 size_to_beat = given.stored_length ? given.stored_length : in.length;
    if (first_look || in.base || given.stored_sum < size_to_beat)
      encode_floats(job, in, size_to_beat, first_look, shared, stored + given.plain_at);
  }
}

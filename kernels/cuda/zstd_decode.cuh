// Decodes a Zstandard frame from any encoder, if it uses no dictionary. Invalid input is reported, and never causes an
// out-of-bounds access. The frame's own checksum is skipped, because the host checks a CRC-32C. Every thread reads the
// headers for itself, so all take the same branches without communicating.
//
// The thread block is a team of kRoundThreads threads, and one more warp, the scout. The team decodes the literals, and
// then replays one round of sequences while the scout finds the next.
#pragma once
#include "zstd_cursor.cuh"
#include "zstd_recent.cuh"
#include "zstd_streams.cuh"

struct ZstdDecoder {
  struct Shared {
    union {
      RoundSpace round;
      StreamsSpace streams;
      struct {
        HuffmanReadSpace huffman_space;
        FseSpace fse_spaces[kFields];
      };
    };
    // These tables are kept, because a later Zstandard block may reuse them.
    HuffmanTable huffman;
    FseTables tables;
    u32 logs[kFields];

    Cursor cursors[2][kRoundThreads];  // the scout fills one array while the team reads the other
    Scout::Window window;
    u32 streams_at, sequences_at;
    u32 produced, literals_left;  // the team's progress, for the scout
    WarpEffects effects;
    u32 job_slot;
  };

  // Literals describes the literals section of a Zstandard block.
  struct Literals {
    u32 type, streams;
    u32 at, end;  // the section after its header
    u32 count;
  };

  static constexpr u32 kNoTable = ~0u;

  Bits stream;
  u32 length;
  Output out;
  Shared& shared;
  RecentOffsets recent{1, 4, 8};

  DEVICE bool run() {
    bool has_checksum;
    u32 at = frame_header(has_checksum);
    if (!at) return false;
    if (thread_index() < kFields) shared.logs[thread_index()] = kNoTable;
    if (thread_index() == 0) shared.huffman.log = 0;
    barrier();

    NO_UNROLL for (bool last = false; !last;) {
      if (at + 3 > length) return false;
      u32 header = stream.peek(8 * at, 24), type = header >> 1 & 3, size = header >> 3;
      at += 3;
      u32 end = at + (type == kRleBlock ? 1 : size);
      if (end > length || type > kCompressedBlock) return false;
      if (!(type == kCompressedBlock ? block(at, end) : out.append(bytes(at), size, type == kRawBlock))) return false;
      at = end, last = header & 1;
    }
    return at + (has_checksum ? 4 : 0) == length;
  }

  DEVICE const u8* bytes(u32 at) const { return reinterpret_cast<const u8*>(stream.words) + at; }

  // Checks the frame's header, and returns its size, or zero if it is invalid.
  DEVICE u32 frame_header(bool& has_checksum) const {
    u32 descriptor = stream.byte(4), size_flag = descriptor >> 6;
    bool single_segment = descriptor & 0x20, reserved = descriptor & 0x08;
    has_checksum = descriptor & 0x04;
    u32 dictionary_bytes = 1 << (descriptor & 3) >> 1, size_bytes = size_flag ? 1 << size_flag : single_segment;
    u32 dictionary_at = 5 + !single_segment, size_at = dictionary_at + dictionary_bytes;
    auto number = [&](u32 at, u32 size) {
      return size ? stream.peek64(8 * at) << (64 - 8 * size) >> (64 - 8 * size) : 0;
    };
    if (stream.words[0] != kZstdMagic || reserved || number(dictionary_at, dictionary_bytes)) return 0;
    if (size_bytes && number(size_at, size_bytes) + (size_bytes == 2 ? 256 : 0) != out.length) return 0;
    return size_at + size_bytes;
  }

  DEVICE Literals literals_header(u32 at) const {
    u64 header = stream.peek64(8 * at);
    u32 type = header & 3, format = header >> 2 & 3, count, size;
    if (type < kHuffmanLiterals) {
      count = format % 2 ? low_bits(header >> 4, format == 1 ? 12 : 20) : u8(header) >> 3;
      at += format % 2 ? 2 + format / 2 : 1, size = type == kRawLiterals ? count : 1;
    } else {
      u32 bits = 6 + 4 * max(format, 1);
      count = low_bits(header >> 4, bits), size = low_bits(header >> (4 + bits), bits), at += (4 + 2 * bits) / 8;
    }
    return {type, format ? 4u : 1u, at, at + size, count};
  }

  // Decodes one compressed block. Each of its four tables is read by a warp of its own.
  DEVICE bool block(u32 at, u32 end) {
    Literals literals = literals_header(at);
    if (literals.end >= end || literals.count > out.length - out.produced) return false;

    u32 first = stream.byte(literals.end), rest = stream.peek(8 * literals.end + 8, 16);
    u32 sequences = first < 128 ? first : first < 255 ? (first - 128) << 8 | u8(rest) : rest + 0x7F00;
    u32 modes_at = literals.end + (first < 128 ? 1 : first < 255 ? 2 : 3);
    if (sequences ? modes_at >= end : modes_at != end) return false;

    bool valid = true;
    if (sequences && warp_index() < kFields) valid = read_table(Field(warp_index()), modes_at, end);
    if (literals.type >= kHuffmanLiterals && warp_index() == kFields) valid = read_code(literals);
    if (barrier_any(!valid)) return false;

    // Literals that need decoding go to the end of the output buffer.
    const u8* literals_end = literals.type == kRawLiterals ? bytes(literals.end) : out.bytes + out.length;
    if (!run_rounds(literals, literals_end, sequences, end)) return false;
    out.produced = shared.produced;
    return out.append(literals_end - shared.literals_left, shared.literals_left);
  }

  // Reads the literals' Huffman code, or checks that an earlier block has left one. One whole warp must call it.
  DEVICE bool read_code(Literals literals) const {
    u32 at = literals.at;
    if (literals.type == kHuffmanLiterals)
      at = read_huffman_table(stream, at, literals.end, shared.huffman_space, shared.huffman);
    if (lane_index() == 0) shared.streams_at = at;
    return at && shared.huffman.log;
  }

  // Reads one field's FSE table. It must read the descriptions of the earlier fields too, to find where they end. One
  // whole warp must call it.
  DEVICE bool read_table(Field mine, u32 at, u32 end) const {
    FseSpace& space = shared.fse_spaces[mine];
    u32 modes = stream.byte(at++), mode = 0, log = 0;
    if (modes & 3) return false;
    NO_UNROLL for (u32 field = 0; field <= mine; field++) {
      const FieldFormat& format = kFieldFormats[field];
      mode = modes >> (6 - 2 * field) & 3;
      warp_barrier();
      if (mode == kPredefinedTable) {
        space.predefine(Field(field)), log = format.predefined_log;
      } else if (mode == kRleTable) {
        if (at >= end || stream.byte(at) >= format.symbols) return false;
        space.give_all_to(stream.byte(at++)), log = 0;
      } else if (mode == kDescribedTable) {
        at = read_fse_counts(stream, at, end, format.symbols, format.max_log, space, log);
        if (!at) return false;
      }
    }
    if (lane_index() == 0 && mine == kFields - 1) shared.sequences_at = at;
    if (mode == kRepeatedTable) return shared.logs[mine] != kNoTable;
    if (lane_index() == 0) shared.logs[mine] = log;
    build_fse_decoder(space, log, kFieldFormats[mine].extra_bits, shared.tables[mine]);
    return true;
  }

  // Decodes the literals and replays all sequences. The scout is always one round ahead of the team. They
  // meet rounds + 1 times, and each meeting tells the scout whether the team has found damage.
  DEVICE bool run_rounds(Literals literals, const u8* literals_end, u32 sequences, u32 end) {
    u32 rounds = divide_up(sequences, kRoundSequences);
    if (thread_index() >= kRoundThreads) {
      Scout scout(stream, shared.tables, shared.window);
      Cursor at = sequences ? first_cursor(end) : Cursor{};
      NO_UNROLL for (u32 round = 0; round <= rounds; round++) {
        u32 left = saturating_sub(sequences, round * kRoundSequences);
        at = scout.mark(at, shared.cursors[round % 2], min(divide_up(left, kRoundShare), kRoundThreads));
        if (barrier_anywhere_any(false)) return false;
      }
      return true;
    }

    bool valid = decode_literals(literals);
    u32 literals_left = literals.count;
    NO_UNROLL for (u32 round = 0;; round++) {
      if (thread_index() == 0) shared.produced = out.produced, shared.literals_left = literals_left;
      if (barrier_anywhere_any(!valid)) return false;
      if (round == rounds) return true;
      valid = replay_round(shared.cursors[round % 2], sequences - round * kRoundSequences, literals_end, literals_left);
    }
  }

  DEVICE bool decode_literals(Literals literals) const {
    u8* buffer = out.bytes + out.length - literals.count;
    if (literals.type == kRleLiterals)
      for (u32 i = thread_index(); i < literals.count; i += kRoundThreads) buffer[i] = stream.byte(literals.at);
    return literals.type < kHuffmanLiterals ||
           read_huffman_streams(stream, shared.streams_at, literals.end, literals.streams, shared.huffman,
                                shared.streams, buffer, literals.count);
  }

  // Reads the initial states. If the stream is too short for them, the team finds the cursor below the stream's start.
  DEVICE Cursor first_cursor(u32 end) const {
    Cursor at{last_bit(stream, shared.sequences_at, end)};
    auto state = [&](Field field) {
      at.skip(shared.logs[field]);
      return stream.peek(at.bit, shared.logs[field]);
    };
    at.literal_length = state(kLiteralLength);
    at.offset = state(kOffset);
    at.match_length = state(kMatchLength);
    return at;
  }

  // Reads and replays the first kRoundSequences of the `left` sequences that remain. The whole team must call it. The
  // round is damaged if any thread returns false.
  DEVICE bool replay_round(const Cursor* cursors, u32 left, const u8* literals_end, u32& literals_left) {
    RawSequence mine[kRoundShare] = {};
    u32 first = thread_index() * kRoundShare, first_bit = 8 * shared.sequences_at;
    bool valid = true;
    if (first < left) {
      Cursor at = cursors[thread_index()];
      UNROLL for (u32 i = 0; i < kRoundShare; i++) {
        if (first + i < left) mine[i] = at.read(stream, shared.tables, first + i + 1 == left);
        mine[i].offset = min(mine[i].offset, RecentOffsets::kBias);
      }
      valid = first + kRoundShare < left ? at.bit >= first_bit : at.bit == first_bit;
    }
    resolve_offsets(mine, recent, shared.effects);
    return out.replay_round(mine, literals_end - literals_left, literals_left) && valid;
  }
};

DEVICE void zstd_decode_batch(BATCH_ARGUMENTS) {
  auto& shared = shared_memory<ZstdDecoder::Shared>();
  for (JobQueue queue(ticket, count, shared.job_slot); queue.next();) {
    Job& job = jobs[queue.index];
    if (!should_decode(job, kZstd)) continue;
    ZstdDecoder decoder{Bits{reinterpret_cast<const u32*>(stored + job.stored_at)}, job.stored_length,
                        Output(plain + job.plain_at, job.plain_length, shared.round), shared};
    if (!(decoder.run() && decoder.out.produced == decoder.out.length) && thread_index() == 0) job.status = kDamaged;
  }
}

// Decodes a Zstandard frame from any encoder, if it uses no dictionary. Invalid input is reported, and never causes an
// out-of-bounds access. The frame's own checksum is skipped, because the host checks a CRC-32C. Every thread reads the
// headers for itself, so all take the same branches without communicating.
#pragma once
#include "zstd_recent.cuh"
#include "zstd_streams.cuh"

struct ZstdDecoder {
  // Cursor is the progress of the one thread that steps the three FSE states.
  struct Cursor {
    u32 bit, states[kFields];
    u32 count;  // the number of sequences read in the last round
  };

  struct Shared {
    union {
      RoundSpace round;
      StreamsSpace streams;
      struct {
        HuffmanReadSpace huffman_space;
        FseSpace fse_space;
      };
    };
    // These tables are kept, because a later Zstandard block may reuse them.
    HuffmanTable huffman;
    FseCell tables[kFields][1 << kMaxFseLog];
    u32 logs[kFields];

    Cursor cursor;
    u32 streams_at, sequences_at;
    WarpEffects effects;
    u32 job_slot;
  };

  static constexpr u32 kNoTable = ~0u;

  Bits stream;
  u32 length;
  Output out;
  Shared& shared;
  u32 reader;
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

  // Decodes one compressed block. One warp reads the Huffman code, while another reads the FSE tables of the sequences.
  // All threads then decode the literals into the end of the output buffer.
  DEVICE bool block(u32 at, u32 end) {
    u64 header = stream.peek64(8 * at);
    u32 type = header & 3, format = header >> 2 & 3, count, size;
    if (type < kHuffmanLiterals) {
      count = format % 2 ? low_bits(header >> 4, format == 1 ? 12 : 20) : u8(header) >> 3;
      at += format % 2 ? 2 + format / 2 : 1, size = type == kRawLiterals ? count : 1;
    } else {
      u32 bits = 6 + 4 * max(format, 1);
      count = low_bits(header >> 4, bits), size = low_bits(header >> (4 + bits), bits), at += (4 + 2 * bits) / 8;
    }
    u32 literals_end = at + size;
    if (literals_end >= end || count > out.length - out.produced) return false;
    u8* literal_buffer = out.bytes + out.length - count;

    u32 first = stream.byte(literals_end), rest = stream.peek(8 * literals_end + 8, 16);
    u32 sequences = first < 128 ? first : first < 255 ? (first - 128) << 8 | u8(rest) : rest + 0x7F00;
    u32 modes_at = literals_end + (first < 128 ? 1 : first < 255 ? 2 : 3);
    if (sequences ? modes_at >= end : modes_at != end) return false;

    bool valid = true;
    if (type == kRleLiterals)
      for (u32 i = thread_index(); i < count; i += kRoundThreads) literal_buffer[i] = stream.byte(at);
    if (type >= kHuffmanLiterals && warp_index() == reader) {
      if (type == kHuffmanLiterals)
        at = read_huffman_table(stream, at, literals_end, shared.huffman_space, shared.huffman);
      valid = at && shared.huffman.log;
      if (lane_index() == 0) shared.streams_at = at;
    }
    if (sequences && warp_index() == reader + 1) valid = read_tables(modes_at, end);
    if (barrier_any(!valid)) return false;
    if (type >= kHuffmanLiterals && !read_huffman_streams(stream, shared.streams_at, literals_end, format ? 4 : 1,
                                                          shared.huffman, shared.streams, literal_buffer, count))
      return false;

    const u8* literals = type == kRawLiterals ? bytes(at) : literal_buffer;
    return (!sequences || decode_sequences(sequences, literals, count)) && out.append(literals, count);
  }

  // Reads the three FSE tables and their initial states. One whole warp must call it.
  DEVICE bool read_tables(u32 at, u32 end) const {
    u32 modes = stream.byte(at++);
    if (modes & 3) return false;
    NO_UNROLL for (u32 field = 0; field < kFields; field++) {
      const FieldFormat& format = kFieldFormats[field];
      u32 mode = modes >> (6 - 2 * field) & 3, log = 0;
      if (mode == kRepeatedTable) {
        if (shared.logs[field] == kNoTable) return false;
        continue;
      } else if (mode == kPredefinedTable) {
        shared.fse_space.predefine(Field(field)), log = format.predefined_log;
      } else if (mode == kRleTable) {
        if (at >= end || stream.byte(at) >= format.symbols) return false;
        shared.fse_space.give_all_to(stream.byte(at++));
      } else {
        at = read_fse_counts(stream, at, end, format.symbols, format.max_log, shared.fse_space, log);
        if (!at) return false;
      }
      if (lane_index() == 0) shared.logs[field] = log;
      build_fse_decoder(shared.fse_space, log, format.extra_bits, shared.tables[field]);
    }

    u32 bit = last_bit(stream, at, end);
    if (bit < 8 * at + shared.logs[0] + shared.logs[1] + shared.logs[2]) return false;
    if (lane_index() == 0) {
      for (u32 field = 0; field < kFields; field++)
        bit -= shared.logs[field], shared.cursor.states[field] = stream.peek(bit, shared.logs[field]);
      shared.cursor.bit = bit, shared.sequences_at = at;
    }
    return true;
  }

  DEVICE bool decode_sequences(u32 left, const u8*& literals, u32& literals_left) {
    u32 first_bit = 8 * shared.sequences_at, bit = shared.cursor.bit;
    NO_UNROLL while (left) {
      u32 window_word = saturating_sub(bit / 32 + 1, kWindowWords);
      load_window(shared.round, stream, length, window_word);
      if (thread_index() == reader * kWarp) read_round(32 * window_word, min(left, kRoundSequences), left);
      barrier();
      u32 count = shared.cursor.count;
      bit = shared.cursor.bit, left -= count;
      if (count == 0 || bit < first_bit) return false;

      RawSequence mine[kRoundShare];
      UNROLL for (u32 i = 0; i < kRoundShare; i++) {
        u32 index = thread_index() * kRoundShare + i;
        mine[i] = index < count ? read_values(shared.round.read[index]) : RawSequence{};
      }
      resolve_offsets(mine, recent, shared.effects);
      if (!out.replay_round(mine, literals, literals_left)) return false;
    }
    return bit == first_bit;
  }

  // This is the serial part, so it does as little as possible. For each sequence it records the symbols and the
  // position of the extra bits, and skips those bits; read_values decodes them in parallel. It stops early at the
  // window's end.
  DEVICE void read_round(u32 window_bit, u32 wanted, u32 left) const {
    Cursor& cursor = shared.cursor;
    Bits window{shared.round.window};
    i32 bit = cursor.bit - window_bit;
    u32 literal = cursor.states[kLiteralLength], offset = cursor.states[kOffset], match = cursor.states[kMatchLength];
    u32 count = 0, stepping = min(wanted, left - 1);
    NO_UNROLL for (;; count++) {
      FseCell l = shared.tables[kLiteralLength][literal], o = shared.tables[kOffset][offset],
              m = shared.tables[kMatchLength][match];
      FseCell sum{l.packed + o.packed + m.packed};
      i32 next = bit - sum.all_bits();
      u64 packed = bit | l.symbol() << 16 | u64((o.packed >> 16) | (m.packed & 0xFFFF0000)) << 32;
      if (count == stepping || next < 0) {
        // A block's last sequence is not followed by state bits.
        next += sum.state_bits();
        if (count == left - 1 && count < wanted && next >= 0) shared.round.read[count++] = packed, bit = next;
        break;
      }
      shared.round.read[count] = packed;
      u32 bits = window.peek32(bit = next);
      offset = o.next_base() + low_bits(bits, o.state_bits());
      match = m.next_base() + low_bits(bits >> o.state_bits(), m.state_bits());
      literal = l.next_base() + low_bits(bits >> (o.state_bits() + m.state_bits()), l.state_bits());
    }
    cursor = {window_bit + bit, {literal, offset, match}, count};
  }

  DEVICE RawSequence read_values(u64 packed) const {
    Bits window{shared.round.window};
    u32 bit = u16(packed);
    auto value = [&](Field field, u32 symbol) {
      u32 bits = kFieldFormats[field].extra_bits[symbol % kMaxFseSymbols];
      return kFieldFormats[field].base[symbol % kMaxFseSymbols] + window.peek(bit -= bits, bits);
    };
    u32 offset = min(value(kOffset, packed >> 32), RecentOffsets::kBias),
        match_length = value(kMatchLength, packed >> 48);
    return {value(kLiteralLength, packed >> 16), match_length + kZstdMinMatch, offset};
  }
};

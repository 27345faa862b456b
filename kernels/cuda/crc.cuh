// 32-bit CRCs, computed by a whole thread block. Each thread checksums one piece, and multiplies its result by the
// power of x that accounts for the bytes after that piece. A CRC is linear, so the XOR of those products is the
// checksum.
#pragma once
#include "batch.cuh"
#include "scan.cuh"

constexpr u32 kCrcThreads = 256;
constexpr u32 kCrcPiece = kMaxBlock / kCrcThreads;

// Polynomials are bit-reversed, as the checksum is: the top bit is x^0.
constexpr u32 kCrcOne = 1u << 31;

template <u32 Polynomial>
struct CrcArithmetic {
  static DEVICE constexpr u32 times_x(u32 a) { return a >> 1 ^ (a & 1 ? Polynomial : 0); }

  static DEVICE constexpr u32 multiply(u32 a, u32 b) {
    u32 product = 0;
    for (u32 bit = kCrcOne; bit; bit >>= 1, b = times_x(b)) product ^= a & bit ? b : 0;
    return product;
  }

  static DEVICE constexpr u32 past_byte(u32 a) {
    for (u32 bit = 0; bit < 8; bit++) a = times_x(a);
    return a;
  }
};

using Crc32c = CrcArithmetic<0x82F63B78>;  // the checksum of blocks
using Crc32 = CrcArithmetic<0xEDB88320>;   // the checksum of ZIP files

struct alignas(16) CrcSlices {
  u32 followed_by[4][256];  // the CRC of one byte followed by 0 to 3 zero bytes
};

template <class Crc>
struct CrcTables {
  CrcSlices slices{};
  u32 past_bytes[kCrcPiece]{};
  u32 past_pieces[kCrcThreads]{};
  u32 past_powers[64]{};  // for 1, 2, 4 and so on bytes

  DEVICE constexpr CrcTables() {
    for (u32 byte = 0; byte < 256; byte++)
      for (u32 zeros = 0, sum = byte; zeros < 4; zeros++) slices.followed_by[zeros][byte] = sum = Crc::past_byte(sum);
    u32 piece = kCrcOne;
    for (u32 i = 0; i < kCrcPiece; i++, piece = Crc::past_byte(piece)) past_bytes[i] = piece;
    for (u32 i = 0, power = kCrcOne; i < kCrcThreads; i++, power = Crc::multiply(power, piece)) past_pieces[i] = power;
    for (u32 i = 0, power = past_bytes[1]; i < 64; i++, power = Crc::multiply(power, power)) past_powers[i] = power;
  }
};

DEVICE_TABLE CrcTables<Crc32c> kCrc32cTables;
DEVICE_TABLE CrcTables<Crc32> kCrc32Tables;

DEVICE const CrcTables<Crc32c>& tables_of(Crc32c) { return kCrc32cTables; }
DEVICE const CrcTables<Crc32>& tables_of(Crc32) { return kCrc32Tables; }

struct CrcShared {
  CrcSlices slices;
  ScanSpace scan;
  u32 job_slot;
};

// Loads the tables into shared memory. Every thread must call it, and a barrier must follow before the first crc.
template <class Crc>
DEVICE CrcShared& start_crc() {
  auto& shared = shared_memory<CrcShared>();
  copy_aligned<kCrcThreads>(&shared.slices, &tables_of(Crc{}).slices, sizeof(CrcSlices));
  return shared;
}

// Checksums 1 to kMaxBlock bytes. Every thread must call it, and each gets the result. It is several times faster if
// `bytes` is 16-byte aligned.
template <class Crc>
DEVICE u32 crc(const u8* bytes, u32 length, CrcShared& shared) {
  const auto& table = shared.slices.followed_by;
  u32 at = thread_index() * kCrcPiece, stop = min(at + kCrcPiece, length), sum = at == 0 ? ~0u : 0;
  bool aligned = reinterpret_cast<u64>(bytes) % 16 == 0;
  for (; aligned && at + 16 <= stop; at += 16) {
    Bytes16 next = *reinterpret_cast<const Bytes16*>(bytes + at);
    UNROLL for (u32 word = 0; word < 4; word++) {
      sum ^= next[word];
      sum = table[3][u8(sum)] ^ table[2][u8(sum >> 8)] ^ table[1][u8(sum >> 16)] ^ table[0][sum >> 24];
    }
  }
  for (; at < stop; at++) sum = table[0][u8(sum ^ bytes[at])] ^ sum >> 8;

  u32 rest = length - stop;
  const auto& tables = tables_of(Crc{});
  sum = Crc::multiply(Crc::multiply(sum, tables.past_bytes[rest % kCrcPiece]), tables.past_pieces[rest / kCrcPiece]);
  return ~block_scan<Xor, kCrcThreads>(shared.scan, sum).total;
}

// Returns what a checksum contributes to that of a longer text, in which `following` more bytes come after its own.
template <class Crc>
DEVICE u32 crc_followed_by(u32 sum, u64 following) {
  NO_UNROLL for (; following; following &= following - 1) sum =
      Crc::multiply(sum, tables_of(Crc{}).past_powers[trailing_zeros64(following)]);
  return sum;
}

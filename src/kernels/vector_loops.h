// The loops that all kernel sets share. Each set includes this with its own compiler flags, which
// also choose XXH3's vector code. Everything here has internal linkage and uses no template of
// the standard library, so that the linker cannot hand one set's instructions to other code.
#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>

#include "kernels/isa.h"

namespace shardkeep {

static inline uint64_t xxh3(const std::byte* data, int64_t size) {
  return XXH3_64bits(data, static_cast<size_t>(size));
}

// XXH3's own loop for long inputs, made of its own steps, with a copy woven in: each cache line is
// loaded once, stored past the cache, and hashed from the register while the store drains.
// `Line::copy(to, stage, from)` stores 64 bytes to both places, and `Line::fence()` orders stores.
// `kib_at(i)` is the address of the input's KiB number i, or past the end, a guess at what is next.
// `Ways` blocks of `rounds` KiB go side by side, every other by `Line::copy_through_cache`.
// Without `Copies`, it only hashes, and fetches the next block in four streams meanwhile.
template <typename Line, int Ways, bool Copies = true, typename KibAt>
static void stream_and_xxh3(std::byte* to, const KibAt& kib_at, int64_t rounds,
                            uint64_t* checksums) {
  constexpr int64_t kLine = XXH_STRIPE_LEN;
  constexpr int64_t kSecretEnd = XXH_SECRET_DEFAULT_SIZE - kLine;
  constexpr int64_t kLinesPerRound = kSecretEnd / XXH_SECRET_CONSUME_RATE;
  static_assert(kLinesPerRound * kLine == kRoundBytes);
  // The processor's own prefetching stops at the end of a page. The far one looks that page up.
  constexpr int64_t kNear = Ways == 1 ? 2 : 1;
  constexpr int64_t kFar = 16;
  constexpr int64_t kStreams = 4;
  struct alignas(kLine) Sums {
    uint64_t lanes[XXH_ACC_NB] = XXH3_INIT_ACC;
  };
  Sums sums[Ways];
  const int64_t size = rounds * kRoundBytes;
  for (int64_t round = 0;; ++round, to += kRoundBytes) {
    const std::byte* from[Ways];
    const std::byte* ahead[Ways];
    for (int way = 0; way < Ways; ++way) {
      from[way] = kib_at((way * rounds) + round);
      ahead[way] = kib_at((way * rounds) + round + kNear);
      if constexpr (Copies) __builtin_prefetch(kib_at((way * rounds) + round + kFar), 0, 2);
      if constexpr (!Copies) ahead[way] = kib_at(rounds) + (round * kRoundBytes / kStreams);
    }
    const auto take_line = [&](int64_t line, int64_t secret_offset) {
#pragma GCC unroll 4
      for (int way = 0; way < Ways; ++way) {
        if constexpr (!Copies) {
          __builtin_prefetch(
              ahead[way] + (line % kStreams * (size / kStreams)) + (line / kStreams * kLine), 0, 2);
          XXH3_accumulate_512(sums[way].lanes, from[way] + (line * kLine),
                              XXH3_kSecret + secret_offset);
          continue;
        }
        alignas(kLine) std::byte stage[kLine];
        __builtin_prefetch(ahead[way] + (line * kLine));
        auto* copy = Line::copy;
        if constexpr (Ways > 1) copy = way % 2 == 0 ? copy : Line::copy_through_cache;
        copy(to + (way * size) + (line * kLine), stage, from[way] + (line * kLine));
        XXH3_accumulate_512(sums[way].lanes, stage, XXH3_kSecret + secret_offset);
      }
    };
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLinesPerRound - 1; ++i) take_line(i, i * XXH_SECRET_CONSUME_RATE);
    if (round + 1 == rounds) {
      take_line(kLinesPerRound - 1, kSecretEnd - XXH_SECRET_LASTACC_START);
      break;
    }
    take_line(kLinesPerRound - 1, (kLinesPerRound - 1) * XXH_SECRET_CONSUME_RATE);
    for (Sums& way : sums) XXH3_scrambleAcc(way.lanes, XXH3_kSecret + kSecretEnd);
  }
  if constexpr (Copies) Line::fence();
  for (const Sums& way : sums) {
    *checksums++ = XXH3_mergeAccs(way.lanes, XXH3_kSecret + XXH_SECRET_MERGEACCS_START,
                                  static_cast<uint64_t>(size) * XXH_PRIME64_1);
  }
}

template <typename Line>
static uint64_t xxh3_in_sequence(const std::byte* data, int64_t size) {
  if (size == 0 || size % kRoundBytes != 0) return xxh3(data, size);
  uint64_t checksum = 0;
  const auto kib_at = [data](int64_t i) { return data + (i * kRoundBytes); };
  stream_and_xxh3<Line, 1, false>(const_cast<std::byte*>(data), kib_at, size / kRoundBytes,
                                  &checksum);
  return checksum;
}

template <typename Line, int Ways, typename KibAt>
static void stream_blocks(std::byte* to, const KibAt& kib_at, int64_t size, int64_t count,
                          uint64_t* checksums) {
  const int64_t rounds = size / kRoundBytes;
  for (int64_t block = 0; block < count;) {
    const auto from = [&kib_at, first = block * rounds](int64_t i) { return kib_at(first + i); };
    if (Ways == 1 || block + Ways <= count) {
      stream_and_xxh3<Line, Ways>(to + (block * size), from, rounds, checksums + block);
      block += Ways;
    } else {
      stream_and_xxh3<Line, 1>(to + (block * size), from, rounds, checksums + block);
      ++block;
    }
  }
}

template <typename Line, int Ways = 1>
static void copy_and_xxh3(std::byte* to, const std::byte* from, int64_t size, int64_t count,
                          uint64_t* checksums) {
  if (size == 0 || size % kRoundBytes != 0 ||
      reinterpret_cast<uintptr_t>(to) % XXH_STRIPE_LEN != 0) {
    for (int64_t block = 0; block < count; ++block, to += size, from += size) {
      std::memcpy(to, from, static_cast<size_t>(size));
      checksums[block] = xxh3(to, size);
    }
    return;
  }
  const auto kib_at = [from](int64_t i) { return from + (i * kRoundBytes); };
  stream_blocks<Line, Ways>(to, kib_at, size, count, checksums);
}

template <typename Line, int Ways = 1>
static void gather_and_xxh3(std::byte* to, const std::byte* const* from, int64_t size,
                            int64_t count, uint64_t* checksums) {
  const auto kib_at = [from, last = (count * size / kRoundBytes) - 1](int64_t i) {
    return i <= last ? from[i] : from[last] + ((i - last) * kRoundBytes);
  };
  stream_blocks<Line, Ways>(to, kib_at, size, count, checksums);
}

// Casts `Lanes` elements at a time with `Step`, and the last few with the portable kernel `Rest`.
template <int64_t Lanes, int64_t ToSize, int64_t FromSize,
          void (*Step)(std::byte*, const std::byte*), CastKernel Kernels::* Rest>
static void cast_loop(std::byte* to, const std::byte* from, int64_t count) {
  int64_t done = 0;
  for (; done + Lanes <= count; done += Lanes) Step(to + (done * ToSize), from + (done * FromSize));
  (kPortableKernels.*Rest)(to + (done * ToSize), from + (done * FromSize), count - done);
}

// An E4M3 code, moved into a float16, is its value over 256, even if it is subnormal. So the
// processor's own cast does the decoding, and the compiler vectorizes the rest.
template <typename Isa>
static void scale_e4m3_loop(float* to, const std::byte* from, int64_t count, float scale) {
  constexpr int64_t kStep = 32;
  for (; count >= kStep; count -= kStep, to += kStep, from += kStep) {
    uint16_t halves[kStep];
    float values[kStep];
#pragma GCC unroll 1
    for (int64_t i = 0; i < kStep; ++i) {
      const auto code = static_cast<uint16_t>(from[i]);
      const auto moved = static_cast<uint16_t>((code + (code & 0x80)) << 7);
      halves[i] = (code & 0x7f) == 0x7f ? 0x7e00 : moved;
    }
    for (int64_t i = 0; i < kStep; i += Isa::kLanes) {
      Isa::from_float16(reinterpret_cast<std::byte*>(values + i),
                        reinterpret_cast<const std::byte*>(halves + i));
    }
    for (int64_t i = 0; i < kStep; ++i) to[i] = values[i] * 256 * scale;
  }
  if (count > 0) kPortableKernels.scale_e4m3(to, from, count, scale);
}

// Keeps the sums of `Isa::kRows` rows and two vectors of columns in registers. `Isa::Floats` is a
// vector of floats, which `Isa::spread(x)` fills, and `Isa::fused(a, b, c)` gives a * b + c.
template <typename Isa>
static void add_product_block(float* to, int64_t stride, const float* left, const float* right,
                              int64_t rank, float scale) {
  using Floats = Isa::Floats;
  constexpr int64_t kBytes = sizeof(Floats);
  constexpr int64_t kWidth = kBytes / int64_t{sizeof(float)};
  const auto floats_at = [](const float* from) {
    Floats floats;
    std::memcpy(&floats, from, sizeof floats);
    return floats;
  };
  Floats sums[Isa::kRows][2] = {};
  for (int64_t k = 0; k < rank; ++k, right += kPanelColumns) {
    const Floats low = floats_at(right);
    const Floats high = floats_at(right + kWidth);
#pragma GCC unroll 8
    for (int64_t row = 0; row < Isa::kRows; ++row) {
      const Floats factor = Isa::spread(left[(row * rank) + k]);
      sums[row][0] = Isa::fused(factor, low, sums[row][0]);
      sums[row][1] = Isa::fused(factor, high, sums[row][1]);
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < 2 * Isa::kRows; ++i) {
    float* const place = to + (i / 2 * stride) + (i % 2 * kWidth);
    const Floats result = floats_at(place) + (sums[i / 2][i % 2] * scale);
    std::memcpy(place, &result, sizeof result);
  }
}

template <typename Isa>
static void add_product_loop(float* band, int64_t stride, const float* left, const float* right,
                             int64_t rank, int64_t panels, float scale) {
  constexpr int64_t kColumns = 2 * sizeof(typename Isa::Floats) / sizeof(float);
  for (; panels > 0; --panels, band += kPanelColumns, right += rank * kPanelColumns) {
    for (int64_t row = 0; row < kBandRows; row += Isa::kRows) {
      for (int64_t column = 0; column < kPanelColumns; column += kColumns) {
        add_product_block<Isa>(band + (row * stride) + column, stride, left + (row * rank),
                               right + column, rank, scale);
      }
    }
  }
}

// Each column of a panel has a sum of its own, so the compiler's vectors do not change the order.
static inline double sum_of_squares_loop(const float* values, int64_t panels) {
  double sums[kPanelColumns] = {};
  for (; panels > 0; --panels, values += kPanelColumns) {
    for (int64_t i = 0; i < kPanelColumns; ++i) sums[i] += double{values[i]} * values[i];
  }
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

// The kernel set of `Isa`, which has `kLanes`, the members of `Line`, one step per cast, and what
// `add_product_block` needs.
template <typename Isa, int Ways = 1>
static constexpr Kernels vector_kernels(const char* name) noexcept {
  return {
      name,
      xxh3,
      xxh3_in_sequence<Isa>,
      copy_and_xxh3<Isa, Ways>,
      gather_and_xxh3<Isa, Ways>,
      cast_loop<Isa::kLanes, 2, 4, Isa::to_bfloat16, &Kernels::float32_to_bfloat16>,
      cast_loop<Isa::kLanes, 4, 2, Isa::from_bfloat16, &Kernels::bfloat16_to_float32>,
      cast_loop<Isa::kLanes, 2, 4, Isa::to_float16, &Kernels::float32_to_float16>,
      cast_loop<Isa::kLanes, 4, 2, Isa::from_float16, &Kernels::float16_to_float32>,
      scale_e4m3_loop<Isa>,
      add_product_loop<Isa>,
      sum_of_squares_loop,
  };
}

}  // namespace shardkeep

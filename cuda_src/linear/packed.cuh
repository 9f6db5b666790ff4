// The quantised matrices of kernels/packed.py, and how their codes become pairs of T in registers.
//
// A weight is its code's value, times its group's scale, times its row's factor. Values are exact
// in T, and the factor is applied in float32, after the product.
#pragma once
#include "../fp8.cuh"
#include "pairs.cuh"

enum Codes : int { FP8, INTEGER, E2M1 };

struct e8m0 {
  unsigned char exponent;
};

template <typename Scale>
DEVICE float widen_scale(Scale scale) {
  if constexpr (same_type<Scale, e8m0>) {
    return __uint_as_float(u32(scale.exponent) << 23);
  } else if constexpr (same_type<Scale, e4m3>) {
    return unpack_pair<f16>(e4m3_pair<f16, 0, 0>(scale.bits)).x;
  } else {
    return to_float(scale);
  }
}

// A group has 2^GROUP_BITS columns. WHOLE_ROW makes one group of a row, however long.
constexpr int WHOLE_ROW = 30;

template <typename T, Codes CODES, typename Scale, int GROUP_BITS>
struct PackedMatrix {
  using Value = T;
  static constexpr int BITS = CODES == FP8 ? 8 : 4, GROUP = 1 << GROUP_BITS;
  static constexpr bool IS_BF16 = same_type<T, bf16>, HAS_GROUPS = GROUP_BITS != WHOLE_ROW;
  // FP8's scales are too small for float16, so they take over this much from the values.
  static constexpr float UNIT = CODES == FP8 && !IS_BF16 ? E4M3_BIAS_FACTOR<f16> : 1.0f;
  // Twice 128 or 1024, whose last bits count in ones.
  static constexpr u32 COUNTER = IS_BF16 ? 0x43004300u : 0x64006400u;

  const unsigned char* codes;
  const Scale* scales;
  const unsigned char* zeros;             // laid out like the scales; without them, 8
  const float* factors;                   // optional
  i64 columns, row_stride, group_stride;  // the strides are the scales'

  struct Group {
    float scale;
    u32 minus_zero;  // what turns COUNTER + code into code - zero

    // 4-bit codes in the lowest bits of each half of a word. The other bits do not matter.
    DEVICE u32 from_nibbles(u32 nibbles) const {
      if constexpr (CODES == INTEGER) {
        u32 counted;  // (nibbles & mask) | COUNTER, for which the compiler takes two instructions
        asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(counted) : "r"(nibbles), "n"(COUNTER));
        return fma_pairs<T>(counted, IS_BF16 ? 0x3f803f80u : 0x3c003c00u, minus_zero);
      } else {
        const u32 fields = (nibbles & 0x00070007u) << (IS_BF16 ? 6 : 9);
        const u32 bias_factor = IS_BF16 ? 0x7e807e80u : 0x74007400u;
        return fma_pairs<T>(fields | (nibbles << 12 & MINUS_ZEROS), bias_factor);
      }
    }

    // Bytes `first` and `first + 1` of eight FP8 codes.
    static DEVICE u32 from_bytes(u32 low, u32 high, int first) {
      const u32 pair = e4m3_pair_unscaled<T>(low, high, first, first + 1);
      return IS_BF16 ? fma_pairs<T>(pair, 0x7b807b80u) : pair;
    }

    // Where T is too narrow for the scale, a second term makes up for what it has lost.
    DEVICE u32 scaled(u32 pair) const {
      if constexpr (!HAS_GROUPS) return pair;
      const u32 rounded = pack_pair<T>(scale, scale);
      if constexpr (same_type<Scale, T> || sizeof(Scale) == 1) return fma_pairs<T>(pair, rounded);
      const float lost = scale - unpack_pair<T>(rounded).x;
      return fma_pairs<T>(pair, rounded, fma_pairs<T>(pair, pack_pair<T>(lost, lost)));
    }
  };

  DEVICE int row_bytes() const { return int(columns) * BITS / 8; }

  // Columns past the last take its group.
  DEVICE int group_index(int row, int column) const {
    return row * int(row_stride) +
           (min(column, int(columns) - 1) >> GROUP_BITS) * int(group_stride);
  }

  DEVICE Group group_at(int index) const {
    const u32 zero = CODES == INTEGER && zeros ? __ldg(zeros + index) : 8;
    return {HAS_GROUPS ? UNIT * widen_scale(scales[index]) : 1.0f,
            (COUNTER | MINUS_ZEROS) + zero * 0x10001u};
  }

  DEVICE Group group(int row, int column) const { return group_at(group_index(row, column)); }

  DEVICE void prefetch_group(int row, int column) const {
    if constexpr (HAS_GROUPS) prefetch(scales + group_index(row, column));
    if (CODES == INTEGER && zeros) prefetch(zeros + group_index(row, column));
  }

  // A row that is one group has its scale in here.
  DEVICE float factor(int row) const {
    const float scale = HAS_GROUPS ? 1.0f : UNIT * widen_scale(scales[group_index(row, 0)]);
    return factors ? scale * factors[row] : scale;
  }
};

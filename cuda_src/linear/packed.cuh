// The quantised matrices of kernels/packed.py, and how their codes become pairs of T in registers.
//
// A weight is its code's value, times its group's scale, times its row's factor. Values are exact
// in T, and the factor is applied in float32, after the product.
#pragma once
#include "../fp8.cuh"
#include "pairs.cuh"

enum Codes : int { FP8, INTEGER, INTEGER_WITH_ZEROS, E2M1 };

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
  static constexpr bool HAS_ZEROS = CODES == INTEGER_WITH_ZEROS;
  static constexpr bool IS_INTEGER = CODES == INTEGER || HAS_ZEROS;
  // In small groups, where each weight is scaled, E2M1's bits are only moved into place. The scale
  // and the factor then make up for the 2^126 between the two types' exponents.
  static constexpr bool ONLY_MOVES = CODES == E2M1 && IS_BF16 && (GROUP == 16 || GROUP == 32);
  // The scales take over this much from the values. An integer code is read as a subnormal, which
  // one product cannot bring up to 1, and FP8's scales are too small for float16.
  static constexpr float UNIT = ONLY_MOVES                 ? 0x1p117f
                                : IS_INTEGER               ? (IS_BF16 ? 0x1p6f : 0x1p9f)
                                : CODES == FP8 && !IS_BF16 ? E4M3_BIAS_FACTOR<f16>
                                                           : 1.0f;

  const unsigned char* codes;
  const Scale* scales;
  const unsigned char* zeros;             // laid out like the scales; INTEGER's are all 8
  const float* factors;                   // optional
  i64 columns, row_stride, group_stride;  // the strides are the scales'

  struct Group {
    float scale;
    u32 minus_zero;

    // The 4-bit codes at bits LOW and 16 + HIGH of a word. Each of the two is 0 or 4. If they
    // differ, E2M1 takes the word for one byte, which holds both.
    template <int LOW, int HIGH>
    DEVICE u32 from_nibbles(u32 word) const {
      if constexpr (IS_INTEGER) {
        constexpr u32 LARGEST_POWER = IS_BF16 ? 0x7f00 : 0x7800, HALVING = IS_BF16 ? 0x80 : 0x400;
        constexpr u32 POWERS = LARGEST_POWER * 0x10001u - HALVING * (LOW | HIGH << 16);
        return fma_pairs<T>(word & (0xfu << LOW | 0xf0000u << HIGH), POWERS, minus_zero);
      } else if constexpr (LOW != HIGH) {
        return from_nibbles<0, 0>(word * 0x1001u);
      } else if constexpr (IS_BF16) {
        // One product copies a code both to the sign's place and to that of the other three bits.
        const u32 moved = (word & 0x000f000fu << LOW) * (0x1040u >> LOW) & 0x81c081c0u;
        return ONLY_MOVES ? moved : fma_pairs<T>(moved, 0x7e807e80u);
      } else {
        const u32 codes = word >> LOW;
        return fma_pairs<T>((codes & 0x00070007u) << 9 | (codes << 12 & MINUS_ZEROS), 0x74007400u);
      }
    }

    // Codes `first` and `first + 4` of a word's eight.
    DEVICE u32 from_word(u32 word, int first) const {
      word >>= first / 2 * 8;
      return first % 2 ? from_nibbles<4, 4>(word) : from_nibbles<0, 0>(word);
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

    // scaled(from_bytes()), where the scale brings the values up as well.
    DEVICE u32 scaled_bytes(u32 low, u32 high, int first) const {
      if constexpr (!HAS_GROUPS) return from_bytes(low, high, first);
      const Group raised{scale * (E4M3_BIAS_FACTOR<T> / UNIT)};
      return raised.scaled(e4m3_pair_unscaled<T>(low, high, first, first + 1));
    }
  };

  DEVICE int row_bytes() const { return int(columns) * BITS / 8; }

  DEVICE void skip_rows(i64 rows) {
    codes += rows * row_bytes(), scales += rows * row_stride;
    if (HAS_ZEROS) zeros += rows * row_stride;
    if (factors) factors += rows;
  }

  // Columns past the last take its group.
  DEVICE int group_index(int row, int column) const {
    return row * int(row_stride) +
           (min(column, int(columns) - 1) >> GROUP_BITS) * int(group_stride);
  }

  DEVICE Group group(int row, int column) const {
    const int index = group_index(row, column);
    const float minus_zero = (HAS_ZEROS ? __ldg(zeros + index) : 8) * (-1.0f / UNIT);
    return {HAS_GROUPS ? UNIT * widen_scale(scales[index]) : 1.0f,
            pack_pair<T>(minus_zero, minus_zero)};
  }

  DEVICE void prefetch_group(int row, int column) const {
    if constexpr (HAS_GROUPS) prefetch(scales + group_index(row, column));
    if constexpr (HAS_ZEROS) prefetch(zeros + group_index(row, column));
  }

  // A row that is one group has its scale in here.
  DEVICE float factor(int row) const {
    const float scale = ONLY_MOVES   ? 0x1p9f
                        : HAS_GROUPS ? 1.0f
                                     : UNIT * widen_scale(scales[group_index(row, 0)]);
    return factors ? scale * factors[row] : scale;
  }
};

// FP8 in the E4M3 format: a sign, four bits of exponent and three of mantissa. The largest value is
// 448, there is no infinity, and the codes 0x7f and 0xff are NaN.
#pragma once
#include "common.cuh"

struct e4m3 {
  unsigned char bits;
};

constexpr float E4M3_MAX = 448.0f;

// The ratio of an E4M3 value to the T with the same sign, exponent and mantissa fields.
template <typename T>
constexpr float E4M3_BIAS_FACTOR = same_type<T, bf16> ? 0x1p120f : 0x1p8f;

// Bytes `first` and `second` of eight codes as a pair of T, each exactly its value over
// E4M3_BIAS_FACTOR, in three instructions. Some are subnormal, and a NaN code counts as 480.
template <typename T>
DEVICE u32 e4m3_pair_unscaled(u32 low, u32 high, int first, int second) {
  constexpr int SIGN_OF = 8;  // a selector with this bit fills its byte with the sign
  const int selectors = first | (SIGN_OF | first) << 4 | second << 8 | (SIGN_OF | second) << 12;
  u32 extended;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(extended) : "r"(low), "r"(high), "r"(selectors));
  return same_type<T, bf16> ? (extended << 4) & 0x87f087f0u : (extended << 7) & 0xbf80bf80u;
}

template <typename T, int FIRST, int SECOND>
DEVICE u32 e4m3_pair_unscaled(u32 codes) {
  return e4m3_pair_unscaled<T>(codes, 0, FIRST, SECOND);
}

// Bytes FIRST and SECOND of `codes` as a pair of T, exactly. A NaN code counts as 480.
template <typename T, int FIRST, int SECOND>
DEVICE u32 e4m3_pair(u32 codes) {
  constexpr u32 MINUS_ZEROS = 0x80008000u;  // sm_80 has no mul for bf16
  u32 pair = e4m3_pair_unscaled<T, FIRST, SECOND>(codes);
  if constexpr (same_type<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7b807b80u), "r"(MINUS_ZEROS));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00u));
  }
  return pair;
}

// Eight codes, in their order.
template <typename T>
DEVICE Vector<T> widen_e4m3(uint2 codes) {
  return {make_uint4(e4m3_pair<T, 0, 1>(codes.x), e4m3_pair<T, 2, 3>(codes.x),
                     e4m3_pair<T, 0, 1>(codes.y), e4m3_pair<T, 2, 3>(codes.y))};
}

// Four codes as two pairs of f16, in their order. A NaN code gives NaN, or 480 before sm_89.
DEVICE uint2 e4m3_quad_to_f16(u32 codes) {
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.x) : "h"(u16(codes)));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.y) : "h"(u16(codes >> 16)));
  return pairs;
#else
  return make_uint2(e4m3_pair<f16, 0, 1>(codes), e4m3_pair<f16, 2, 3>(codes));
#endif
}

// What the cvt of sm_89 does, for the cards before it.
DEVICE u32 round_to_e4m3(float x) {
  if (x != x) return 0x7f;
  const u32 sign = __float_as_uint(x) >> 24 & 0x80;
  const float size = fminf(fabsf(x), E4M3_MAX);
  if (size < 0x1p-6f) return sign | __float2int_rn(size * 0x1p9f);
  const u32 bits = __float_as_uint(size);
  return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

// The nearest codes, with ties to even and saturating at 448. The first is in the low byte.
DEVICE u16 pack_e4m3_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return u16(round_to_e4m3(first) | round_to_e4m3(second) << 8);
#endif
}

DEVICE u32 pack_e4m3_quad(float first, float second, float third, float fourth) {
  return pack_e4m3_pair(first, second) | u32(pack_e4m3_pair(third, fourth)) << 16;
}

// Arithmetic on two 16-bit values in one register. All of it is fma, the only kind that sm_80 has
// for bfloat16.
#pragma once
#include "../common.cuh"

constexpr u32 MINUS_ZEROS = 0x80008000u;

template <typename T>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 addend = MINUS_ZEROS) {
  u32 result;
  if constexpr (same_type<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
  }
  return result;
}

// x weight, or x (1 + weight) with one rounding.
template <bool UNIT_OFFSET>
DEVICE u32 apply_gain(u32 x, u32 weight) {
  return fma_pairs<bf16>(x, weight, UNIT_OFFSET ? x : MINUS_ZEROS);
}

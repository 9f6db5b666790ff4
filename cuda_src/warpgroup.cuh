// Hopper's 64 x 64 x 16 matrix product, which four warps run together and asynchronously.
//
// Each warp holds 16 rows of the sum, as eight of tensor_core.cuh's fragments. Operands in shared
// memory have 128-byte rows under the 128-byte swizzle, and start at a multiple of 1024 bytes.
#pragma once
#include "common.cuh"

DEVICE u64 matrix_descriptor(u32 address) {
  constexpr u64 EIGHT_ROWS = 1024 >> 4, SWIZZLE_128 = 1;
  return (address & 0x3ffff) >> 4 | EIGHT_ROWS << 16 | EIGHT_ROWS << 32 | SWIZZLE_128 << 62;
}

// Makes this thread's finished copies visible to the products.
DEVICE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Stops the compiler from moving work on `sum` across this point.
template <int FRAGMENTS>
DEVICE void pin_registers(float (&sum)[FRAGMENTS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i) asm volatile("" : "+f"(sum[i / 4][i % 4])::"memory");
}

template <int FRAGMENTS>
DEVICE void wait_products(float (&sum)[FRAGMENTS][4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_registers(sum);
}

#define WGMMA(TYPE)                                                                    \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE                          \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define FRAGMENT(i) "+f"(sum[i][0]), "+f"(sum[i][1]), "+f"(sum[i][2]), "+f"(sum[i][3])
#define SUM                                                                                  \
  FRAGMENT(0), FRAGMENT(1), FRAGMENT(2), FRAGMENT(3), FRAGMENT(4), FRAGMENT(5), FRAGMENT(6), \
      FRAGMENT(7)

// sum = (ADD ? sum : 0) + a b^T, with both in shared memory.
template <typename T, bool ADD>
DEVICE void product_with_transposed(float (*sum)[4], u64 a, u64 b) {
  if constexpr (same_type<T, bf16>) {
    asm volatile(WGMMA("bf16") "%32, %33, %34, 1, 1, 0, 0;" : SUM : "l"(a), "l"(b), "n"(int(ADD)));
  } else {
    asm volatile(WGMMA("f16") "%32, %33, %34, 1, 1, 0, 0;" : SUM : "l"(a), "l"(b), "n"(int(ADD)));
  }
}

// sum += a b, with a in registers.
template <typename T>
DEVICE void product_add(float (*sum)[4], const u32 (&a)[4], u64 b) {
  if constexpr (same_type<T, bf16>) {
    asm volatile(WGMMA("bf16") "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : SUM
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    asm volatile(WGMMA("f16") "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : SUM
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

#undef SUM
#undef FRAGMENT
#undef WGMMA

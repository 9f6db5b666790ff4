// Hopper's 64 x N x 16 matrix product, which a group of four warps runs asynchronously.
//
// Each warp holds 16 rows of the sum, as N / 8 of tensor_core.cuh's fragments. Operands in shared
// memory have 128-byte rows under the 128-byte swizzle, and start at a multiple of 1024 bytes.
#pragma once
#include "common.cuh"

constexpr int WARP_GROUP = 4 * WARP;

// The shuffle tells the compiler that a warp's lanes agree.
DEVICE int warp_group_id() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP_GROUP, 0); }

template <int REGISTERS>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// `group_bytes` lie between one eight rows and the next. `slab_bytes` lie between one 64 columns
// and the next, and matter to `product_add` alone.
DEVICE u64 matrix_descriptor(u32 address, u64 group_bytes = 1024, u64 slab_bytes = 1024) {
  constexpr u64 SWIZZLE_128 = 1;
  return (address & 0x3ffff) >> 4 | slab_bytes >> 4 << 16 | group_bytes >> 4 << 32 |
         SWIZZLE_128 << 62;
}

// The products read shared memory by another proxy than this thread has written it.
DEVICE void show_stores_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Stops the compiler from moving work on `sum` across this point.
template <int FRAGMENTS>
DEVICE void pin_registers(float (&sum)[FRAGMENTS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i) asm volatile("" : "+f"(sum[i / 4][i % 4])::"memory");
}

template <int FRAGMENTS>
DEVICE void pin_registers(u32 (&operand)[FRAGMENTS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i) asm volatile("" : "+r"(operand[i / 4][i % 4])::"memory");
}

// Waits until at most PENDING committed groups of products are unfinished.
template <int PENDING, int FRAGMENTS>
DEVICE void wait_products(float (&sum)[FRAGMENTS][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin_registers(sum);
}

// The instruction names every register of the sum, and then its other operands.
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 \
  NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128                                                                           \
  NAMES_64                                                                                  \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_192                                                                           \
  NAMES_128                                                                                 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256                                                                              \
  NAMES_192                                                                                    \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, "   \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"
#define FRAGMENT(i) "+f"(sum[i][0]), "+f"(sum[i][1]), "+f"(sum[i][2]), "+f"(sum[i][3])
#define EIGHT(i)                                                                   \
  FRAGMENT(i), FRAGMENT(i + 1), FRAGMENT(i + 2), FRAGMENT(i + 3), FRAGMENT(i + 4), \
      FRAGMENT(i + 5), FRAGMENT(i + 6), FRAGMENT(i + 7)
#define SUM_16 FRAGMENT(0), FRAGMENT(1)
#define SUM_32 SUM_16, FRAGMENT(2), FRAGMENT(3)
#define SUM_64 EIGHT(0)
#define SUM_128 SUM_64, EIGHT(8)
#define SUM_192 SUM_128, EIGHT(16)
#define SUM_256 SUM_192, EIGHT(24)
#define TYPED(TYPE, N, REST, ...)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N \
               "}, " REST ";"                                                                 \
               : SUM_##N                                                                      \
               : __VA_ARGS__)
#define WGMMA(N, ...)                                                                    \
  if constexpr (8 * FRAGMENTS == N && same_type<T, bf16>) TYPED("bf16", N, __VA_ARGS__); \
  if constexpr (8 * FRAGMENTS == N && same_type<T, f16>) TYPED("f16", N, __VA_ARGS__)

// sum = (ADD ? sum : 0) + a b^T, with both in shared memory.
template <typename T, bool ADD, int FRAGMENTS>
DEVICE void product_with_transposed(float (&sum)[FRAGMENTS][4], u64 a, u64 b) {
  static_assert(FRAGMENTS == 4 || FRAGMENTS == 8 || FRAGMENTS == 16);
  WGMMA(32, "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADD)));
  WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADD)));
  WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADD)));
}

// The same with a in registers.
template <typename T, bool ADD, int FRAGMENTS>
DEVICE void product_with_transposed(float (&sum)[FRAGMENTS][4], const u32 (&a)[4], u64 b) {
  static_assert(FRAGMENTS >= 2 && 32 % FRAGMENTS == 0);
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD))
  WGMMA(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, 0", OPERANDS);
  WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, 0", OPERANDS);
  WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, 0", OPERANDS);
  WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, 0", OPERANDS);
  WGMMA(256, "{%128, %129, %130, %131}, %132, %133, 1, 1, 0", OPERANDS);
#undef OPERANDS
}

// sum += a b, with a in registers.
template <typename T, int FRAGMENTS>
DEVICE void product_add(float (&sum)[FRAGMENTS][4], const u32 (&a)[4], u64 b) {
  static_assert(FRAGMENTS % 8 == 0 && FRAGMENTS <= 32);
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", OPERANDS);
  WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", OPERANDS);
  WGMMA(192, "{%96, %97, %98, %99}, %100, 1, 1, 1, 1", OPERANDS);
  WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1", OPERANDS);
#undef OPERANDS
}

// Asynchronous copies into shared memory, and the warp-wide matrix instructions of sm_80.
//
// In a fragment, lane l holds rows l / 4 and l / 4 + 8, at columns 2 (l % 4) and the next.
#pragma once
#include "common.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Copies 16 bytes, or writes zeros without reading if `valid` is false. There is no L2 eviction
// hint: ptxas 13.0 turns some hinted copies into illegal instructions.
DEVICE void copy_async(u32 target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

DEVICE void store_shared(u32 target, uint4 values) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(values.x),
               "r"(values.y), "r"(values.z), "r"(values.w));
}

// A hint, which GPUs before Hopper go without. Both numbers are multiples of 16.
DEVICE void prefetch_to_l2(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
#endif
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 (&matrices)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&matrices)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row)
               : "memory");
}

// sum (16 x 8) += a (16 x 16) b (16 x 8)
template <typename T>
DEVICE void multiply_add(float (&sum)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
#define MMA(TYPE)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (same_type<T, bf16>) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

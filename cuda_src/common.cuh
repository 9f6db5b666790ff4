// Number types, 16-byte vectors, reductions and launch ordering, for every kernel.
//
// No CUDA header is included: the 16-bit types need four instructions, and parsing cuda_fp16.h
// would take longer than compiling most of these kernels.
#pragma once

#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float minus_infinity() { return __int_as_float(0xff800000); }
__host__ DEVICE constexpr int ceil_div(int count, int step) { return (count + step - 1) / step; }
DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <typename A, typename B>
constexpr bool same_type = false;
template <typename A>
constexpr bool same_type<A, A> = true;

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two 16-bit values in one register, the first in the low half.
template <typename T>
DEVICE u32 pack_pair(float first, float second) {
  u32 pair;
  if constexpr (same_type<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <typename T>
DEVICE float2 unpack_pair(u32 pair) {
  return make_float2(to_float(T{u16(pair)}), to_float(T{u16(pair >> 16)}));
}

template <typename T>
DEVICE T from_float(float x) {
  if constexpr (same_type<T, float>) {
    return x;
  } else {
    return T{u16(pack_pair<T>(x, 0.0f))};
  }
}

// What one aligned 16-byte access moves.
template <typename T>
struct Vector {
  static constexpr int SIZE = 16 / sizeof(T);
  uint4 bits;

  static DEVICE Vector load(const T* source) { return {*reinterpret_cast<const uint4*>(source)}; }
  DEVICE void store(T* target) const { *reinterpret_cast<uint4*>(target) = bits; }

  DEVICE void unpack(float (&values)[SIZE]) const {
    const u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (same_type<T, float>) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = unpack_pair<T>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }

  static DEVICE Vector pack(const float (&values)[SIZE]) {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (same_type<T, float>) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return {make_uint4(words[0], words[1], words[2], words[3])};
  }
};

// Every lane of each aligned group of LANES gets the group's result.
template <int LANES = WARP>
DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <int LANES = WARP>
DEVICE float warp_max(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// Every thread gets the block's result. The block must consist of whole warps, and zero must be
// neutral to REDUCE_WARP.
template <typename T, T (*REDUCE_WARP)(T)>
DEVICE T block_reduce(T x) {
  __shared__ T partial[WARP];
  x = REDUCE_WARP(x);
  __syncthreads();  // an earlier call may still be reading
  if (lane_id() == 0) partial[warp_id()] = x;
  __syncthreads();
  return REDUCE_WARP(lane_id() < blockDim.x / WARP ? partial[lane_id()] : T(0));
}

DEVICE float block_sum(float x) { return block_reduce<float, warp_sum<WARP>>(x); }

// Lets the kernel behind in the stream start. It still waits for this one's results.
DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits for the kernel ahead in the stream, then lets the one behind start. At least one block
// calls it, even with nothing to do. Until then a thread writes nothing, and reads only what is
// fixed for the whole step. Pointers to anything else must not be __restrict__, or the compiler may
// move their loads above the wait.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  start_next_kernel();
}

// For a small weight that is needed right after the wait, and has left the caches since last time.
DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Barrier 0 is that of __syncthreads. `threads` counts those that wait and those that only arrive.
DEVICE void named_barrier_wait(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

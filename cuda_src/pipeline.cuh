// Hopper's copy engine (TMA), and the barriers by which one warp hands its tiles to others.
#pragma once
#include "tensor_core.cuh"

// Describes an array and the box of it that one copy moves. kernels/tensor_map.py makes them.
struct alignas(64) TensorMap {
  u64 words[16];
};

// Copies the box whose corner is (x, y, z, w), with zeros for what lies outside the array.
DEVICE void copy_box(u32 target, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// The same for data that is read only once, which L2 should drop first.
DEVICE void stream_box(u32 target, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5, %6}], [%2], policy; }" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The barriers of a ring of STAGES buffers. Turn t uses buffer t % STAGES.
// Whole warps call every method but the first. Racecheck credits a release only to the threads that
// arrive, so a buffer that ordinary stores refill has all of a reading warp's lanes arrive.
template <int STAGES, int ARRIVING_LANES = 1>
struct Pipeline {
  u64 full[STAGES], empty[STAGES];

  DEVICE void initialize(int reading_warps) {
    for (int stage = 0; stage < STAGES; ++stage) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(at(full, stage)) : "memory");
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at(empty, stage)),
                   "r"(reading_warps * ARRIVING_LANES)
                   : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  DEVICE void wait_until_empty(u32 turn) { wait(at(empty, turn), ~(turn / STAGES) & 1); }
  DEVICE void wait_until_full(u32 turn) { wait(at(full, turn), turn / STAGES & 1); }

  // Waits for the buffer. It is full once `bytes` have been copied with the returned barrier.
  DEVICE u32 begin_filling(u32 turn, int bytes) {
    wait_until_empty(turn);
    __syncwarp();
    if (lane_id() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at(full, turn)),
                   "r"(bytes)
                   : "memory");
    }
    __syncwarp();
    return barrier(turn);
  }

  DEVICE u32 barrier(u32 turn) { return at(full, turn); }

  DEVICE void release(u32 turn) {
    __syncwarp();
    if (lane_id() < ARRIVING_LANES) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at(empty, turn)) : "memory");
    }
  }

 private:
  static DEVICE u32 at(u64* barriers, u32 turn) { return shared_address(barriers + turn % STAGES); }

  static DEVICE void wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }
};

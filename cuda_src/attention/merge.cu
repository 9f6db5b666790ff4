// The Helix merge: joins attention over shards of the keys into attention over all of them.
//
//   outputs [outer, shards, inner, size]    stats [outer, shards, inner, 2 or 1]
//   merged  [outer, inner, size]            merged_stats [outer, inner, 2 or 1], optional
//
// With one column, the statistics are log-sum-exps. A thread owns 16 bytes of the result, and asks
// for BATCH shards of it before it uses any. Large inputs are bound by memory bandwidth. Small ones
// are bound by latency, so WAYS lanes then share a vector's shards, to need fewer rounds of loads.
#include "merge.cuh"

template <typename In, typename Out, int STATS, int BATCH, int WAYS>
__global__ void __launch_bounds__(256)
    merge(Out* merged, float* merged_stats, const uint4* outputs, const float* stats, float scale,
          int shards, u32 inner, u32 head_vectors, u32 heads, bool is_small_grid) {
  constexpr int SIZE = Vector<In>::SIZE, VECTORS_PER_WARP = WARP / WAYS;
  // Large grids that queue up early land unevenly on the multiprocessors.
  if (is_small_grid) start_next_kernel();

  const u32 warp = blockIdx.x * (blockDim.x / WARP) + warp_id();
  const u32 vector = warp * VECTORS_PER_WARP + lane_id() % VECTORS_PER_WARP;
  const int way = lane_id() / VECTORS_PER_WARP;
  const u32 head = vector / head_vectors, column = vector % head_vectors;
  const u64 first_part = u64(head / inner) * shards * inner + head % inner + u64(way) * inner;
  const u64 part_step = u64(inner) * WAYS, vector_step = part_step * head_vectors;
  outputs += first_part * head_vectors + column;
  stats += first_part * STATS;
  wait_for_inputs();

  AttentionState<SIZE> state;
#pragma unroll 1
  for (int left = head < heads ? shards - way : 0; left > 0; left -= BATCH * WAYS) {
    Vector<In> batch[BATCH];
    float2 batch_stats[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i, outputs += vector_step, stats += part_step * STATS) {
      if (i * WAYS >= left) continue;
      batch_stats[i] = make_float2(stats[0], STATS == 2 ? stats[1] : 1.0f);
      batch[i].bits = *outputs;
    }
    state.add(batch, batch_stats);
  }
  if constexpr (WAYS > 1) state.join_lanes(WAYS);
  if (head >= heads || way != 0) return;

  state.store(merged + u64(vector) * SIZE, scale);
  if (merged_stats == nullptr || column != 0) return;
  if constexpr (STATS == 2) {
    reinterpret_cast<float2*>(merged_stats)[head] = make_float2(state.max, state.sum);
  } else {
    merged_stats[head] = state.max + logf(state.sum);
  }
}

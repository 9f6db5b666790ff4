// Joins the parts of the tasks that a plan has split, and readies the plan for the next layer.
//
// The blocks of an item's parts share its result among them, 16 bytes a thread. Bound by latency,
// so where the parts are many, several lanes share a vector's parts, to need fewer rounds of loads.
#include "merge.cuh"
#include "plan.cuh"

template <typename T>
__global__ void __launch_bounds__(512)
    merge_parts(AttentionOutput<T> out, Plan plan, int head_size) {
  constexpr int BATCH = 4;
  start_next_kernel();

  const int split_tasks = plan.split_tasks(), head_vectors = head_size / 4;
  for (int index = blockIdx.x; index < split_tasks; index += gridDim.x) {
    const Task task(plan, index);
    const int vectors = task.tokens * task.tile_heads * head_vectors;
    const int threads = task.parts * blockDim.x, thread = task.part * blockDim.x + threadIdx.x;
    int ways = 1;
    while (ways < WARP && ways * BATCH < task.parts && 2 * ways * vectors <= threads) ways *= 2;
    const int warp_vectors = WARP / ways, way = lane_id() / warp_vectors;
    wait_for_inputs();

    for (int first = thread / WARP * warp_vectors; first < vectors; first += threads / ways) {
      const int vector = first + lane_id() % warp_vectors;
      const int query = vector / head_vectors, column = vector % head_vectors * 4;
      const int parts = task.has(query) ? task.parts : 0;
      AttentionState<4> state;
      for (int first_part = way; first_part < parts; first_part += BATCH * ways) {
        Vector<float> values[BATCH];
        float2 stats[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const int part = first_part + i * ways;
          if (part >= parts) continue;
          const int at =
              out.part_index(plan, index + (part - task.part) * int(plan.head_tiles), query);
          values[i] = Vector<float>::load(out.part_values + at * head_size + column);
          stats[i] = out.part_stats[at];
        }
        state.add(values, stats);
      }
      state.join_lanes(ways);
      if (parts == 0 || way != 0) continue;
      const i64 at = out.index(plan, task, query);
      state.store(out.values + at * head_size + column);
      if (out.stats && column == 0) out.stats[at] = make_float2(state.max, state.sum);
    }
  }
  if (blockIdx.x == 0) {
    wait_for_inputs();
    if (threadIdx.x == 0) plan.counts->claimed = 0;
  }
}

// Gives each choice of an expert a row, so that an expert's rows are neighbours, and cuts those
// into the tiles of tiles.cuh.
//
//   chosen, places [choices]    grid 1, with a thread for each expert at least
//
// The order of an expert's rows varies, but no result depends on it.
#include "../common.cuh"

constexpr int MOST_EXPERTS = 1024;

// The sum of `own` over the threads before this one, and over all.
DEVICE int2 sum_before(int own) {
  __shared__ int of_warps[WARP];
  int sum = own;
  for (int step = 1; step < WARP; step *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane_id() >= step) sum += before;
  }
  __syncthreads();  // an earlier call may still be reading
  if (lane_id() == WARP - 1) of_warps[warp_id()] = sum;
  __syncthreads();
  const int of_warp = lane_id() < blockDim.x / WARP ? of_warps[lane_id()] : 0;
  return {sum - own + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? of_warp : 0),
          __reduce_add_sync(ALL_LANES, of_warp)};
}

extern "C" __global__ void __launch_bounds__(MOST_EXPERTS)
    sort_choices(int* places, int* tile_experts, int2* tile_rows, int tiles, int tile_tokens,
                 const int* chosen, int choices) {
  __shared__ int counts[MOST_EXPERTS], next_rows[MOST_EXPERTS];
  counts[threadIdx.x] = 0;
  wait_for_inputs();
  __syncthreads();
#pragma unroll 8
  for (int i = threadIdx.x; i < choices; i += blockDim.x) {
    if (const int expert = chosen[i]; expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();

  const int count = counts[threadIdx.x], first_row = sum_before(count).x;
  next_rows[threadIdx.x] = first_row;
  const auto [first_tile, used_tiles] = sum_before(ceil_div(count, tile_tokens));
  for (int row = 0, tile = first_tile; row < count; row += tile_tokens, ++tile) {
    tile_experts[tile] = threadIdx.x;
    tile_rows[tile] = {first_row + row, min(tile_tokens, count - row)};
  }
  for (int i = used_tiles + threadIdx.x; i < tiles; i += blockDim.x) tile_experts[i] = -1;
#pragma unroll 8
  for (int i = threadIdx.x; i < choices; i += blockDim.x) {
    const int expert = chosen[i];
    places[i] = expert < 0 ? -1 : atomicAdd(&next_rows[expert], 1);
  }
}

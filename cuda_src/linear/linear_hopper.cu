// linear_hopper.cuh for a W of 16 bits, which the tensor cores read from shared memory.
//
//   W in boxes of (64, ROWS / halves, halves, DEPTH)
//
// Bound by the rate at which W is read.
#include "linear_hopper.cuh"

template <typename T, int ROWS, int DEPTH>
struct PlainWeights {
  static constexpr int STAGE_BYTES = DEPTH * ROWS * 128, PARTS = 1;
  const TensorMap& map;
  int first_half;

  DEVICE void fetch(u32 target, u32 barrier, int first_column, int turn) const {
    stream_box(target, map, barrier, 0, first_column, first_half, DEPTH * turn);
  }

  // Rows past ROWS are whatever lies behind them in the stage, and their sums are never read.
  template <int GROUPS>
  DEVICE void multiply(float (&sums)[GROUPS][4], const char* stage, u64 inputs, int, int) const {
    const u64 weights = matrix_descriptor(shared_address(stage) + warp_group_id() * 64 * 128);
    pin_registers(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4 * DEPTH; ++step) {
      product_with_transposed<T, true>(sums, weights + step_offset<ROWS>(step),
                                       inputs + step_offset<8 * GROUPS>(step));
    }
  }

  DEVICE void start(int, int) const {}
  DEVICE void finish(const float (*)[4]) const {}
};

template <typename T, int TOKENS, int ROWS, int SPLITS, int DEPTH, int STAGES, bool EXPERTS>
__global__ void __launch_bounds__(BLOCK_THREADS<TOKENS, ROWS>) __cluster_dims__(SPLITS, 1, 1)
    linear_hopper(Epilogue<T> rest, float scale, int tokens, int slabs,
                  const __grid_constant__ TensorMap weight_map,
                  const __grid_constant__ TensorMap input_map, ExpertTiles tiles) {
  const ExpertTile tile = tiles.own<EXPERTS>(tokens);
  if (EXPERTS && tile.tokens <= blockIdx.x / SPLITS * TOKENS) return;  // a tile may be two blocks
  rest.move_to(tile);
  const PlainWeights<T, ROWS, DEPTH> weights{weight_map, tile.expert * (rest.gated ? 2 : 1)};
  multiply_tile<T, TOKENS, ROWS, SPLITS, DEPTH, STAGES>(rest, scale, tile, slabs, input_map,
                                                        weights);
}

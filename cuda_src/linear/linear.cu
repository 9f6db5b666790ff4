// out = scale act(norm(x) W^T + bias + delta) + residual, for few tokens, in one pass over W.
//
//   x [tokens, in_features]    W [out_features, or twice that if gated, in_features]
//   grid ceil(rows of W / ROWS)
//
// Bound by the rate at which W is read, so the aim is to keep memory busy at all times. A block
// streams ROWS rows of W through a ring in shared memory, DEPTH columns a stage, and fills the ring
// before the kernel ahead has ended. The rows of x ride in the same stages. Warps split each
// stage's columns, with W as the tensor cores' large operand, and add their sums at the end.
//
// With NORM, RMSNorm is folded in: x takes the norm's weight on its way into the product, and the
// result is divided by x's RMS. Only bfloat16 has the range for that order. With UNIT_OFFSET the
// norm's gain is 1 + its weight.
//
// A delta must come from lora.cu's kernels just ahead. x is final by the time that they start this
// one, so the product runs beside them, and only its end waits for the delta.
#include "../experts/tiles.cuh"
#include "../tensor_core.cuh"
#include "activation.cuh"
#include "pairs.cuh"

template <typename T>
struct Layer {
  const T* weight;
  const T* bias;
  const T* norm_weight;
  i64 in_features, out_features, activation;
  ClampedGlu clamp;
};

template <typename T, typename Out, bool NORM, bool UNIT_OFFSET, bool GATED, int TOKENS, int ROWS,
          int WARPS, int DEPTH, int STAGES, bool EXPERTS>
__global__ void __launch_bounds__(WARPS* WARP)
    linear(Out* out, const T* x, const T* delta, const T* residual, int tokens, Layer<T> layer,
           float eps, float scale, ExpertTiles tiles) {
  constexpr int THREADS = WARPS * WARP, CHUNKS = DEPTH / 8, ROWS_AT_ONCE = THREADS / CHUNKS;
  constexpr int COLUMNS = GATED ? ROWS / 2 : ROWS, GROUPS = ceil_div(TOKENS, 8);
  // A stage holds W's rows, gates first, then x's, then the norm's weight.
  constexpr int NORM_ROW = ROWS + TOKENS, STAGE_ROWS = NORM_ROW + NORM;
  constexpr int WEIGHT_COPIES = ROWS / ROWS_AT_ONCE, COPIES = ceil_div(STAGE_ROWS, ROWS_AT_ONCE);
  static_assert(THREADS % CHUNKS == 0 && ROWS % ROWS_AT_ONCE == 0 && DEPTH % (32 * WARPS) == 0);
  extern __shared__ __align__(128) char ring[];
  __shared__ float squares_by_warp[WARPS][8 * GROUPS];

  // A row's chunks are permuted to spread them over the banks. Padding the rows would do that too,
  // but copies that straddle 128-byte lines of shared memory are far slower.
  auto place = [&](int stage, u32 row, u32 chunk) -> u32 {
    return shared_address(ring) + (row * CHUNKS + (chunk ^ (row & 7))) * 16 +
           stage * STAGE_ROWS * CHUNKS * 16;
  };

  const int in_features = layer.in_features, out_features = layer.out_features;
  if constexpr (EXPERTS) {
    const ExpertTile tile = tiles.own<true>(tokens);
    if (tile.tokens == 0) return;
    const i64 first_row = tile.expert * (1 + GATED) * layer.out_features;
    layer.weight += first_row * in_features;
    if (layer.bias) layer.bias += first_row;
    x += i64(tile.first_input) * in_features, out += i64(tile.first_output) * out_features;
    tokens = tile.tokens;
  }
  const int first_column = blockIdx.x * COLUMNS;
  const u32 lane = threadIdx.x % WARP, chunk = threadIdx.x % CHUNKS,
            first_row = threadIdx.x / CHUNKS;
  const T* sources[COPIES];
  bool needed[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) {
    const int row = first_row + i * ROWS_AT_ONCE;
    if (i < WEIGHT_COPIES) {
      const int column = min(first_column + row % COLUMNS, out_features - 1);
      sources[i] = layer.weight + i64(row / COLUMNS * out_features + column) * in_features;
    } else {
      sources[i] = NORM && row == NORM_ROW ? layer.norm_weight : x + (row - ROWS) * in_features;
    }
    sources[i] += chunk * 8;
    needed[i] = i < WEIGHT_COPIES || row < ROWS + tokens || (NORM && row == NORM_ROW);
  }
  auto fetch = [&](int stage, int offset, int first_copy, int end_copy) {
    if (offset >= in_features) return;
    const bool inside = offset + chunk * 8 < in_features;
#pragma unroll
    for (int i = first_copy; i < end_copy; ++i) {
      const u32 target = place(stage, first_row + i * ROWS_AT_ONCE, chunk);
      if (needed[i]) copy_async(target, sources[i] + offset, inside);
    }
  };

#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage, stage * DEPTH, 0, WEIGHT_COPIES);
  if (delta) {
    start_next_kernel();
  } else {
    wait_for_inputs();
  }
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) {
    fetch(stage, stage * DEPTH, WEIGHT_COPIES, COPIES);
    commit_copies();
  }

  // A thread finishes one column for a few tokens. It asks early for what they add.
  static_assert(THREADS % COLUMNS == 0);
  constexpr int TOKEN_STEP = THREADS / COLUMNS, RESULTS = ceil_div(TOKENS, TOKEN_STEP);
  const int own_row = threadIdx.x % COLUMNS, column = first_column + own_row;
  const int first_token = column < out_features ? threadIdx.x / COLUMNS : tokens;
  T skipped[RESULTS] = {}, deltas[RESULTS][1 + GATED] = {}, biases[1 + GATED] = {};
  auto load_addends = [&] {
#pragma unroll
    for (int i = 0; i < RESULTS; ++i) {
      const int token = first_token + i * TOKEN_STEP;
      if (residual && token < tokens) skipped[i] = residual[token * out_features + column];
#pragma unroll
      for (int is_up = 0; is_up <= GATED; ++is_up) {
        if (delta && token < tokens)
          deltas[i][is_up] = delta[(token * (1 + GATED) + is_up) * out_features + column];
        if (layer.bias && i == 0 && token < tokens)
          biases[is_up] = layer.bias[is_up * out_features + column];
      }
    }
  };
  if (!delta) load_addends();

  // The rows of tokens that are not there hold anything, which only reaches sums that nobody reads.
  float sums[GROUPS][ROWS / 16][4] = {};
  float squares[GROUPS][4] = {};  // x x^T, of which the diagonal is used
  auto multiply = [&](int stage, int first_chunk) {
    u32 weights[ROWS / 16][2][4], norm_weight[4];
#pragma unroll
    for (int i = 0; i < ROWS / 8; ++i) {
      load_matrices(weights[i / 2][i % 2],
                    place(stage, i / 2 * 16 + lane % 16, first_chunk + i % 2 * 2 + lane / 16));
    }
    if constexpr (NORM) load_matrices(norm_weight, place(stage, NORM_ROW, first_chunk + lane / 8));
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      u32 inputs[4];
      load_matrices(inputs, place(stage, ROWS + 8 * group + lane % (TOKENS < 8 ? TOKENS : 8),
                                  first_chunk + lane / 8));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 low = inputs[2 * half], high = inputs[2 * half + 1];
        if constexpr (NORM) {
          multiply_add<T>(squares[group], {low, 0, high, 0}, low, high);
          low = apply_gain<UNIT_OFFSET>(low, norm_weight[2 * half]);
          high = apply_gain<UNIT_OFFSET>(high, norm_weight[2 * half + 1]);
        }
#pragma unroll
        for (int tile = 0; tile < ROWS / 16; ++tile) {
          multiply_add<T>(sums[group][tile], weights[tile][half], low, high);
        }
      }
    }
  };
#pragma unroll 1
  for (int lap = 0; lap < in_features; lap += STAGES * DEPTH) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      if (lap + stage * DEPTH >= in_features) break;
      wait_copies<STAGES - 1>();
      __syncthreads();
#pragma unroll
      for (int slice = 0; slice < CHUNKS / 4; slice += WARPS)
        multiply(stage, 4 * (slice + warp_id()));
      __syncthreads();
      fetch(stage, lap + (STAGES + stage) * DEPTH, 0, COPIES);
      commit_copies();
    }
  }

  if (delta) {
    wait_for_inputs();
    load_addends();
  }
  // The ring is free now, and takes every warp's sums as [WARPS, TOKENS, ROWS].
  auto sum_at = [&](int warp, int token, int row) -> float& {
    return reinterpret_cast<float*>(ring)[(warp * TOKENS + token) * (ROWS + 4) + row];
  };
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
#pragma unroll
    for (int i = 0; i < ROWS / 4; ++i) {
      const int token = 8 * group + lane % 4 * 2 + i % 2, row = i / 2 * 8 + lane / 4;
      if (TOKENS >= 8 || token < TOKENS) sum_at(warp_id(), token, row) = sums[group][i / 4][i % 4];
    }
    if (NORM && lane % 4 == lane / 8) {
      squares_by_warp[warp_id()][8 * group + lane / 4] =
          lane / 4 % 2 ? squares[group][1] : squares[group][0];
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < RESULTS; ++i) {
    const int token = first_token + i * TOKEN_STEP;
    if (token >= tokens) return;
    float inverse_rms = 1.0f;
    if constexpr (NORM) {
      float total = 0.0f;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) total += squares_by_warp[warp][token];
      inverse_rms = rsqrtf(__fdividef(total, in_features) + eps);
    }
    auto product = [&](int is_up) {
      float total = 0.0f;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp)
        total += sum_at(warp, token, is_up * COLUMNS + own_row);
      return total * inverse_rms + to_float(biases[is_up]) + to_float(deltas[i][is_up]);
    };
    const float first = product(0), up = GATED ? product(1) : 1.0f;
    const bool is_clamped = GATED && layer.clamp.limit;
    const float value =
        is_clamped ? layer.clamp(first, up) : activate(Activation(layer.activation), first) * up;
    out[token * out_features + column] = from_float<Out>(value * scale + to_float(skipped[i]));
  }
}

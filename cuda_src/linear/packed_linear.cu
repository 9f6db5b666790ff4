// linear.cu for a quantised W, which is widened in registers.
//
//   x [tokens, columns]    grid (ceil(tokens / TOKENS), ceil(rows of W / (16 TILES)))
//
// Bound by the rate at which W is read, and for 4 bits nearly by the instructions that widen it. A
// block takes TILES tiles of 16 rows, which if gated are 8 gates and their 8 up projections. Its
// warps take slabs of 128 bytes a row in turn, each through a ring of its own, and add their sums
// at the end. The order of a product's inner axis is free, so a lane widens 16 bytes in whatever
// order is cheapest, and reads x in the same order.
#include "../tensor_core.cuh"
#include "epilogue.cuh"
#include "packed.cuh"

struct Words {
  u32 at[4];

  static DEVICE Words load(const void* source, bool exists) {
    const uint4 bits = exists ? *static_cast<const uint4*>(source) : uint4{};
    return {bits.x, bits.y, bits.z, bits.w};
  }
};

template <typename Matrix, typename Out, bool NORM, bool UNIT_OFFSET, int TOKENS, int TILES,
          int WARPS, int STAGES, typename T = typename Matrix::Value>
__global__ void __launch_bounds__(WARPS* WARP, TOKENS <= 8 ? 16 / WARPS : 1)
    packed_linear(Epilogue<T> rest, float scale, Matrix matrix, const T* x, int tokens,
                  const T* norm_weight, float eps) {
  constexpr int ROWS = 16 * TILES, GROUPS = TOKENS / 8, LANE_COLUMNS = 128 / Matrix::BITS;
  // If the four lanes of a row share a group, their sum is scaled, and not each weight.
  constexpr bool SCALES_SUMS = Matrix::HAS_GROUPS && Matrix::GROUP >= 4 * LANE_COLUMNS;
  extern __shared__ __align__(128) char bytes[];
  __shared__ float squares_by_warp[WARPS][TOKENS];
  auto& ring = reinterpret_cast<uint4(*)[STAGES][ROWS][8]>(bytes)[warp_id()];
  auto place = [&](int stage, int row, int chunk) {
    return &ring[stage][row][chunk ^ row % 2 * 4];
  };

  const int columns = rest.gated ? ROWS / 2 : ROWS, first_column = blockIdx.y * columns;
  const int out_features = rest.out_features, in_features = matrix.columns;
  auto row_of = [&](int own_row) {
    const int column = rest.gated ? own_row / 16 * 8 + own_row % 8 : own_row;
    return min(first_column + column, out_features - 1) +
           (rest.gated && own_row & 8) * out_features;
  };
  const int row_bytes = matrix.row_bytes();
  u32 starts[ROWS / 4];
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {
    starts[i] = u32(row_of(4 * i + lane_id() / 8)) * row_bytes + lane_id() % 8 * 16;
  }
  const int prefetched_row = row_of(lane_id() % ROWS);
  auto fetch = [&](int stage, int offset) {
    if (offset < row_bytes) {
#pragma unroll
      for (int i = 0; i < ROWS / 4; ++i) {
        copy_async(shared_address(place(stage, 4 * i + lane_id() / 8, lane_id() % 8)),
                   matrix.codes + (starts[i] + offset), offset + lane_id() % 8 * 16 < row_bytes);
      }
      matrix.prefetch_group(prefetched_row, offset * 8 / Matrix::BITS);
      if (NORM)
        prefetch(norm_weight + min((offset + 4 * lane_id()) * 8 / Matrix::BITS, in_features - 1));
    }
    commit_copies();
  };
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage, 128 * (stage * WARPS + warp_id()));

  int rows[TILES][2];
  float factors[TILES][2];
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    rows[i / 2][i % 2] = row_of(8 * i + lane_id() / 4);
    factors[i / 2][i % 2] = matrix.factor(rows[i / 2][i % 2]);
  }
  wait_for_inputs();

  const int first_token = blockIdx.x * TOKENS, own_tokens = min(TOKENS, tokens - first_token);
  const T* own_x = x + i64(first_token + lane_id() / 4) * in_features;
  if (rest.residual && threadIdx.x < own_tokens) {
    prefetch(rest.residual + i64(first_token + threadIdx.x) * out_features + first_column);
  }

  float sums[TILES][GROUPS][4] = {};
  float squares[GROUPS][4] = {};  // x x^T, of which the diagonal is used
  // Eight columns of x, as pairs in the order in which codes are widened.
  auto read_inputs = [&](int group, int column) {
    const bool inside = column < in_features;
    Words inputs = Words::load(own_x + 8 * group * in_features + column,
                               inside && 8 * group + lane_id() / 4 < own_tokens);
    auto& [a, b, c, d] = inputs.at;
    if constexpr (NORM) {
      multiply_add<T>(squares[group], {a, 0, b, 0}, a, b);
      multiply_add<T>(squares[group], {c, 0, d, 0}, c, d);
      const Words gains = Words::load(norm_weight + column, inside);
#pragma unroll
      for (int i = 0; i < 4; ++i) inputs.at[i] = apply_gain<UNIT_OFFSET>(inputs.at[i], gains.at[i]);
    }
    if constexpr (Matrix::BITS == 8) return inputs;
    return Words{__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632), __byte_perm(b, d, 0x5410),
                 __byte_perm(b, d, 0x7632)};
  };
  auto multiply = [&](int stage, int chunk, int column) {
    constexpr int VECTORS = LANE_COLUMNS / 8;
    Words inputs[GROUPS][VECTORS];
#pragma unroll
    for (int i = 0; i < GROUPS * VECTORS; ++i) {
      inputs[i / VECTORS][i % VECTORS] = read_inputs(i / VECTORS, column + i % VECTORS * 8);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      typename Matrix::Group groups[2];
      Words codes[2];
      float unscaled[GROUPS][4] = {};
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        u32 weights[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (vector == 0)
            codes[half] =
                Words::load(place(stage, 16 * tile + 8 * half + lane_id() / 4, chunk), true);
          if (8 * vector % Matrix::GROUP == 0)
            groups[half] = matrix.group(rows[tile][half], column + 8 * vector);
          const u32* words = codes[half].at + vector * Matrix::BITS / 4;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            u32& pair = weights[i / 2][i % 2 * 2 + half];
            if constexpr (Matrix::BITS == 8) {
              pair = groups[half].from_bytes(words[0], words[1], 2 * i);
            } else {
              pair = groups[half].from_nibbles(words[0] >> 4 * i);
            }
            if constexpr (!SCALES_SUMS) pair = groups[half].scaled(pair);
          }
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; ++i) {
          const u32* pairs = inputs[i / 2][vector].at + i % 2 * 2;
          multiply_add<T>(SCALES_SUMS ? unscaled[i / 2] : sums[tile][i / 2], weights[i % 2],
                          pairs[0], pairs[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * GROUPS && SCALES_SUMS; ++i) {
        sums[tile][i / 4][i % 4] += unscaled[i / 4][i % 4] * groups[i % 4 / 2].scale;
      }
    }
  };
  for (int stage = 0, offset = 128 * warp_id(); offset < row_bytes; offset += 128 * WARPS) {
    wait_copies<STAGES - 1>();
    __syncwarp();
#pragma unroll(Matrix::BITS == 8 ? 2 : 1)
    for (int half = 0; half < 2; ++half) {
      const int chunk = 4 * half + lane_id() % 4;
      multiply(stage, chunk, offset * 8 / Matrix::BITS + chunk * LANE_COLUMNS);
    }
    __syncwarp();
    fetch(stage, offset + 128 * WARPS * STAGES);
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  // A warp's ring is free now, and takes its sums as [TOKENS, ROWS].
  static_assert(TOKENS * ROWS * sizeof(float) <= sizeof(ring));
  auto sum_at = [&](int warp, int token, int row) -> float& {
    return reinterpret_cast<float*>(bytes + warp * sizeof(ring))[token * ROWS + row];
  };
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i) {
      sum_at(warp_id(), 8 * group + lane_id() % 4 * 2 + i % 2, i / 2 * 8 + lane_id() / 4) =
          sums[i / 4][group][i % 4] * factors[i / 4][i % 4 / 2];
    }
    if (NORM && lane_id() % 4 == lane_id() / 8) {
      squares_by_warp[warp_id()][8 * group + lane_id() / 4] =
          lane_id() / 4 % 2 ? squares[group][1] : squares[group][0];
    }
  }
  __syncthreads();

  auto over_warps = [](auto term) {
    float total = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += term(warp);
    return total;
  };
  for (int i = threadIdx.x; i < own_tokens * ROWS; i += WARPS * WARP) {
    const int token = i / ROWS, column = i % ROWS;
    if (column >= columns || first_column + column >= out_features) continue;
    float inverse_rms = 1.0f;
    if constexpr (NORM) {
      const float total = over_warps([&](int warp) { return squares_by_warp[warp][token]; });
      inverse_rms = rsqrtf(__fdividef(total, in_features) + eps);
    }
    rest.template finish_one<Out>(
        first_token + token, first_column + column, scale, [&](int is_up) {
          const int row = rest.gated ? column / 8 * 16 + 8 * is_up + column % 8 : column;
          return inverse_rms * over_warps([&](int warp) { return sum_at(warp, token, row); });
        });
  }
}

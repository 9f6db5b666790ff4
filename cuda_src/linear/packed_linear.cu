// linear.cu for a quantised W, which is widened in registers.
//
//   x [tokens, columns]    grid (ceil(tokens / TOKENS), ceil(rows of W / (16 tiles)))
//
// Bound by the rate at which W is read, and for 4 bits nearly by the instructions that widen it. A
// block takes `tiles` tiles of 16 rows, which if gated are 8 gates and their 8 up projections. Its
// warps take slabs of 128 bytes a row in turn. A warp keeps a slab's x in registers while it
// streams that slab of every tile through a ring of its own. The order of a product's inner axis is
// free, so a lane widens 16 bytes in whatever order is cheapest, and holds x in the same order.
//
// The tensor cores multiply eight columns of x at once. With fewer tokens, the spare columns hold
// the warp's next slabs, so one token's x is read in a single round trip.
#include "../tensor_core.cuh"
#include "epilogue.cuh"
#include "packed.cuh"

// A longer ring is slower, since x and the scales then wait behind more weights.
constexpr int MOST_TILES = 16, STAGES = 2;

struct Words {
  u32 at[4];

  static DEVICE Words load(const void* source, bool exists = true) {
    const uint4 bits = exists ? *static_cast<const uint4*>(source) : uint4{};
    return {bits.x, bits.y, bits.z, bits.w};
  }
};

// A warp's share of x, in GROUPS of eight tokens, and its product with a slab of one tile.
template <typename Matrix, int GROUPS, typename T = typename Matrix::Value>
struct SlabProduct {
  // A lane has one 16-byte chunk in each half of a slab's row.
  static constexpr int CHUNK_COLUMNS = 128 / Matrix::BITS, VECTORS = CHUNK_COLUMNS / 8;
  // If the four lanes of a row share a group, their sum is scaled, and not each weight.
  static constexpr bool SCALES_SUMS = Matrix::HAS_GROUPS && Matrix::GROUP >= 4 * CHUNK_COLUMNS;

  Words inputs[GROUPS][2][VECTORS];
  float squares[GROUPS][4] = {};  // x x^T, of which the diagonal is used

  static DEVICE int column_of(int slab, int half, int vector) {
    return (8 * slab + 4 * half + lane_id() % 4) * CHUNK_COLUMNS + 8 * vector;
  }

  // `row` is this lane's token, or null.
  template <bool NORM, bool UNIT_OFFSET>
  DEVICE void read(int group, const T* row, int slab, int columns, const T* norm_weight) {
#pragma unroll
    for (int i = 0; i < 2 * VECTORS; ++i) {
      const int column = column_of(slab, i / VECTORS, i % VECTORS);
      Words& values = inputs[group][i / VECTORS][i % VECTORS];
      values = Words::load(row + column, row && column < columns);
      auto& [a, b, c, d] = values.at;
      if constexpr (NORM) {
        const Words gains = Words::load(norm_weight + column, row && column < columns);
        multiply_add<T>(squares[group], {a, 0, b, 0}, a, b);
        multiply_add<T>(squares[group], {c, 0, d, 0}, c, d);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          values.at[j] = apply_gain<UNIT_OFFSET>(values.at[j], gains.at[j]);
      }
      if constexpr (Matrix::BITS == 4) {
        values = {__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632), __byte_perm(b, d, 0x5410),
                  __byte_perm(b, d, 0x7632)};
      }
    }
  }

  // `codes` are this lane's chunks by half, and `rows` are their rows of W.
  DEVICE void multiply(float (&sums)[GROUPS][4], const Matrix& matrix, const Words (&codes)[2][2],
                       const int (&rows)[2], int slab) const {
    typename Matrix::Group groups[2][2];
    float parts[2][GROUPS][4] = {};
#pragma unroll
    for (int step = 0; step < 2 * VECTORS; ++step) {
      const int vector = step / 2, half = step % 2;
      u32 weights[2][4];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        auto& group = groups[half][row];
        if (8 * vector % Matrix::GROUP == 0) {
          const bool whole_slab = Matrix::GROUP >= 8 * CHUNK_COLUMNS;
          group = matrix.group(
              rows[row], whole_slab ? 8 * CHUNK_COLUMNS * slab : column_of(slab, half, vector));
        }
        const u32* words = codes[half][row].at + vector * Matrix::BITS / 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32& pair = weights[i / 2][i % 2 * 2 + row];
          pair = Matrix::BITS == 8 ? group.from_bytes(words[0], words[Matrix::BITS / 8], 2 * i)
                                   : group.from_word(words[0], i);
          if constexpr (!SCALES_SUMS) pair = group.scaled(pair);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; ++i) {
        const u32* pairs = inputs[i / 2][half][vector].at + i % 2 * 2;
        multiply_add<T>(parts[half][i / 2], weights[i % 2], pairs[0], pairs[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) {
      auto scaled = [&](int half) {
        return parts[half][i / 4][i % 4] * (SCALES_SUMS ? groups[half][i % 4 / 2].scale : 1.0f);
      };
      sums[i / 4][i % 4] = scaled(0) + scaled(1);
    }
  }
};

template <typename Matrix, typename Out, bool NORM, bool UNIT_OFFSET, int TOKENS, int WARPS,
          bool EXPERTS, typename T = typename Matrix::Value>
__global__ void __launch_bounds__(WARPS* WARP, TOKENS <= 8 ? 16 / WARPS : 1)
    packed_linear(Epilogue<T> rest, float scale, Matrix matrix, const T* x, int tokens, int tiles,
                  const T* norm_weight, float eps, ExpertTiles expert_tiles) {
  constexpr int GROUPS = TOKENS / 8, SLAB_COLUMNS = 1024 / Matrix::BITS;
  extern __shared__ __align__(128) char bytes[];
  __shared__ float squares[TOKENS][WARPS], factors[16 * MOST_TILES];
  auto& rings = *reinterpret_cast<uint4(*)[WARPS][STAGES][16][8]>(bytes);
  // For each tile and token, a warp's sums of rows r and r + 8.
  auto totals = reinterpret_cast<float2(*)[WARPS][8]>(bytes + sizeof(rings));
  auto place = [&](int stage, int row, int chunk) {
    return &rings[warp_id()][stage][row][chunk ^ row % 2 * 4];
  };

  if constexpr (EXPERTS) {
    const ExpertTile own = expert_tiles.own<true>(tokens);
    if (own.tokens == 0) return;
    rest.move_to(own), matrix.skip_rows(own.expert * rest.rows());
    x += own.first_input * matrix.columns, tokens = own.tokens;
  }
  const int out_features = rest.out_features, columns = matrix.columns;
  const int tile_columns = rest.gated ? 8 : 16, first_column = blockIdx.y * tiles * tile_columns;
  const int lower_rows = rest.gated ? out_features : 8;
  const int last_row = rest.rows() - 1, row_bytes = matrix.row_bytes();
  auto row_of = [&](int tile, int row) {
    return min(first_column + tile * tile_columns + (row % 8 + row / 8 * lower_rows), last_row);
  };
  int fetched_slab = warp_id(), fetched_tile = 0;
  auto fetch = [&](int stage) {
    const int offset = 128 * fetched_slab + lane_id() % 8 * 16;
    if (128 * fetched_slab < row_bytes) {
      const unsigned char* source = matrix.codes + offset;
#pragma unroll
      for (int first = 0; first < 16; first += 4) {
        const int row = first + lane_id() / 8;
        copy_async(shared_address(place(stage, row, lane_id() % 8)),
                   source + i64(row_of(fetched_tile, row)) * row_bytes, offset < row_bytes);
      }
      matrix.prefetch_group(row_of(fetched_tile, lane_id() % 16), fetched_slab * SLAB_COLUMNS);
    }
    commit_copies();
    if (++fetched_tile == tiles) fetched_tile = 0, fetched_slab += WARPS;
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage);
  for (int i = threadIdx.x; NORM && 64 * i < columns; i += WARPS * WARP)
    prefetch(norm_weight + 64 * i);
  for (int i = threadIdx.x; i < 16 * tiles; i += WARPS * WARP) {
    factors[i] = matrix.factor(row_of(i / 16, i % 16));
  }

  // Column n of the tensor cores' x is token n % width, at the warp's (n / width)-th slab ahead.
  const int first_token = blockIdx.x * TOKENS, own_tokens = min(TOKENS, tokens - first_token);
  const int width_bits = min(32 - __clz(own_tokens - 1), 3), width = 1 << width_bits;
  const int own_token = lane_id() / 4 & width - 1, slabs_ahead = lane_id() / 4 >> width_bits;
  wait_for_inputs();
  if (rest.residual && threadIdx.x < own_tokens) {
    prefetch(rest.residual + i64(first_token + threadIdx.x) * out_features + first_column);
  }

  SlabProduct<Matrix, GROUPS> product;
  for (int slab = warp_id(), stage = 0; 128 * slab < row_bytes; slab += WARPS) {
    const int first_live_column = (slab / WARPS << width_bits) % 8;
#pragma unroll
    for (int group = 0; group < GROUPS && first_live_column == 0; ++group) {
      const int token = 8 * group + own_token;
      const T* row = token < own_tokens ? x + i64(first_token + token) * columns : nullptr;
      product.template read<NORM, UNIT_OFFSET>(group, row, slab + slabs_ahead * WARPS, columns,
                                               norm_weight);
    }
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, stage = stage + 1 == STAGES ? 0 : stage + 1) {
      wait_copies<STAGES - 1>();
      __syncwarp();
      Words codes[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        codes[i / 2][i % 2] =
            Words::load(place(stage, i % 2 * 8 + lane_id() / 4, i / 2 * 4 + lane_id() % 4));
      }
      float sums[GROUPS][4];
      product.multiply(sums, matrix, codes,
                       {row_of(tile, lane_id() / 4), row_of(tile, 8 + lane_id() / 4)}, slab);
      __syncwarp();
      fetch(stage);
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; ++i) {
        const int token = i / 2 * 8 + lane_id() % 4 * 2 + i % 2 - first_live_column;
        if (u32(token) >= own_tokens) continue;
        float2& total = totals[tile * own_tokens + token][warp_id()][lane_id() / 4];
        const float2 before = slab < WARPS ? float2{} : total;
        total = {before.x + sums[i / 2][i % 2], before.y + sums[i / 2][2 + i % 2]};
      }
    }
  }

#pragma unroll
  for (int group = 0; group < GROUPS && NORM; ++group) {
    const float* sums = product.squares[group];
    float diagonal = __shfl_sync(ALL_LANES, lane_id() / 4 % 2 ? sums[1] : sums[0],
                                 lane_id() % 8 * 4 + lane_id() % 8 / 2);
    for (int step = 4; step >= width; step /= 2)
      diagonal += __shfl_xor_sync(ALL_LANES, diagonal, step);
    if (lane_id() < 8) squares[8 * group + lane_id()][warp_id()] = diagonal;
  }
  __syncthreads();

  auto over_warps = [](auto term) {
    float total = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += term(warp);
    return total;
  };
  for (int i = threadIdx.x; i < own_tokens * tiles * 16; i += WARPS * WARP) {
    const int token = i / (16 * tiles), tile = i / 16 % tiles, row = i % 16;
    const int column = first_column + tile * tile_columns + row;
    if (row >= tile_columns || column >= out_features) continue;
    float inverse_rms = 1.0f;
    if constexpr (NORM) {
      const float total = over_warps([&](int warp) { return squares[token][warp]; });
      inverse_rms = rsqrtf(__fdividef(total, columns) + eps);
    }
    rest.template finish_one<Out>(first_token + token, column, scale, [&](int is_up) {
      const auto& sums = totals[tile * own_tokens + token];
      return inverse_rms * factors[16 * tile + 8 * is_up + row] * over_warps([&](int warp) {
               return is_up || row >= 8 ? sums[warp][row % 8].y : sums[warp][row % 8].x;
             });
    });
  }
}

// linear_hopper.cuh for a quantised W, which is widened in registers on its way to the tensor
// cores.
//
//   W as 16-bit values, in boxes of (a stage's 32, 64 or 128 bytes, ROWS / halves, halves, 1)
//
// Bound by the instructions that widen W, or from about 128 tokens on by the tensor cores.
#include "linear_hopper.cuh"
#include "packed.cuh"

template <typename Matrix, int ROWS, int DEPTH>
struct PackedWeights {
  using T = typename Matrix::Value;
  using Group = typename Matrix::Group;
  static constexpr int COLUMNS = 64 * DEPTH, ROW_BYTES = COLUMNS * Matrix::BITS / 8;
  // One part of a stage is widened while the other is multiplied.
  static constexpr int STAGE_BYTES = ROWS * ROW_BYTES, PARTS = 2, PART_STEPS = 4 * DEPTH / PARTS;
  static constexpr int GROUP_STEPS = (Matrix::GROUP < COLUMNS ? Matrix::GROUP : COLUMNS) / 16;

  const TensorMap& map;
  const Matrix& matrix;
  int out_features;
  bool gated;
  int first_half;
  int rows[2];  // of W, for this lane's two halves of a fragment
  float factors[2];
  Group groups[2], next[2];  // for this step, and for those ahead

  // Rows past ROWS repeat the last, and their sums are never read.
  static DEVICE int own_row(int half) {
    return min(16 * warp_id() + 8 * half + lane_id() / 4, ROWS - 1);
  }

  DEVICE void fetch(u32 target, u32 barrier, int first_column, int turn) const {
    copy_box(target, map, barrier, turn * ROW_BYTES / 2, first_column, first_half, 0);
  }

  DEVICE void start(int first_column, int turn) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int is_up = gated && own_row(half) >= ROWS / 2;
      const int column = first_column + own_row(half) - is_up * (ROWS / 2);
      rows[half] = min(column, out_features - 1) + (first_half + is_up) * out_features;
      factors[half] = matrix.factor(rows[half]);
      next[half] = matrix.group(rows[half], turn * COLUMNS);
      matrix.prefetch_group(rows[half], turn * COLUMNS + (1 + lane_id() % 4) * 128);
    }
  }

  // The copy engine permutes the 16-byte chunks of a row by the number of its 128-byte line.
  static DEVICE uint4 read_chunk(const char* stage, int half, int chunk) {
    const int row = own_row(half) * ROW_BYTES;
    return *reinterpret_cast<const uint4*>(stage + row +
                                           16 * (chunk ^ row / 128 % (ROW_BYTES / 16)));
  }

  // The step's columns 8 side + 2 (lane % 4) and the next.
  static DEVICE u32 widen(const uint4& chunk, int step, int side, const Group& group) {
    const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    if constexpr (Matrix::BITS == 8) {
      return group.scaled_bytes(words[2 * side], words[2 * side + 1], lane_id() % 4 * 2);
    } else {
      const int byte = lane_id() % 4, copies = Matrix::IS_INTEGER ? byte * 0x1111 : byte + 0x4440;
      const u32 codes = __byte_perm(words[step % 2 * 2 + side], 0, copies);
      return group.scaled(group.template from_nibbles<0, 4>(codes));
    }
  }

  template <int GROUPS>
  DEVICE void multiply(float (&sums)[GROUPS][4], const char* stage, u64 inputs, int turn,
                       int part) {
    if (part == 0) matrix.prefetch_group(lane_id() % 2 ? rows[1] : rows[0], turn * COLUMNS + 512);
    u32 weights[PART_STEPS][4];
    uint4 chunks[2];
#pragma unroll
    for (int i = 0; i < PART_STEPS; ++i) {
      const int step = part * PART_STEPS + i;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (step % GROUP_STEPS == 0) {
          groups[half] = next[half];
          if (Matrix::HAS_GROUPS)
            next[half] = matrix.group(rows[half], turn * COLUMNS + 16 * (step + GROUP_STEPS));
        }
        if (step * Matrix::BITS % 8 == 0)
          chunks[half] = read_chunk(stage, half, step * Matrix::BITS / 8);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          weights[i][2 * side + half] = widen(chunks[half], step, side, groups[half]);
        }
      }
    }
    pin_registers(weights);
    begin_products();
#pragma unroll
    for (int i = 0; i < PART_STEPS; ++i) {
      product_with_transposed<T, true>(sums, weights[i],
                                       inputs + step_offset<8 * GROUPS>(part * PART_STEPS + i));
    }
  }

  template <int GROUPS>
  DEVICE void finish(float (&sums)[GROUPS][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) sums[i / 4][i % 4] *= factors[i % 4 / 2];
  }
};

// NEIGHBOURS blocks share a multiprocessor, so that one widens while another waits.
template <typename Matrix, int TOKENS, int ROWS, int SPLITS, int DEPTH, int STAGES, int NEIGHBOURS,
          bool EXPERTS, typename T = typename Matrix::Value>
__global__ void __launch_bounds__(BLOCK_THREADS<TOKENS, ROWS>, NEIGHBOURS) __cluster_dims__(SPLITS,
                                                                                            1, 1)
    packed_hopper(Epilogue<T> rest, float scale, int tokens, int slabs,
                  const __grid_constant__ TensorMap weight_map,
                  const __grid_constant__ TensorMap input_map, ExpertTiles tiles, Matrix matrix) {
  const ExpertTile tile = tiles.own<EXPERTS>(tokens);
  if (EXPERTS && tile.tokens == 0) return;
  rest.move_to(tile);
  const PackedWeights<Matrix, ROWS, DEPTH> weights{weight_map, matrix, int(rest.out_features),
                                                   rest.gated != 0,
                                                   tile.expert * (rest.gated ? 2 : 1)};
  multiply_tile<T, TOKENS, ROWS, SPLITS, DEPTH, STAGES>(rest, scale, tile, slabs, input_map,
                                                        weights);
}

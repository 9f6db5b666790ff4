// Makes packed matrices while a model loads: from floats, or from codes that are stored transposed.
//
//   weights [rows, columns]    codes [rows, kept_columns] or [rows, ceil(kept_columns / 2)]
//
// A rank keeps `kept_columns` from `first_column` on, with the scales of the whole row. Rounding
// does the host's float32 operations in the host's order, so both give the same bits. The copy from
// the host bounds the speed of all three.
#include "../fp8.cuh"

using byte = unsigned char;

constexpr float LEAST_FLOAT32 = 0x1p-126f;  // the least normal numbers
constexpr float LEAST_FLOAT16 = 0x1p-14f;
constexpr int TILE = 32;

// The bits of magnitudes are in their order, with NaN above all. fmaxf would drop it.
DEVICE u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffffu; }
DEVICE u32 warp_max_bits(u32 bits) { return __reduce_max_sync(ALL_LANES, bits); }
DEVICE u32 block_max_bits(u32 bits) { return block_reduce<u32, warp_max_bits>(bits); }

// Weights that are all 0 would get a scale of 0. NaN stays.
DEVICE float at_least(float scale, float least) { return scale < least ? least : scale; }

// A block for each row.
template <typename T>
__global__ void round_to_fp8(byte* codes, float* scales, const T* weights, int columns,
                             int first_column, int kept_columns) {
  wait_for_inputs();
  const i64 row = blockIdx.x;
  weights += row * columns;
  u32 largest = 0;
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    largest = max(largest, magnitude_bits(to_float(weights[column])));
  }
  const float scale = at_least(__uint_as_float(block_max_bits(largest)) / E4M3_MAX, LEAST_FLOAT32);
  if (threadIdx.x == 0) scales[row] = scale;
  for (int i = threadIdx.x; i < kept_columns; i += blockDim.x) {
    const float scaled = to_float(weights[first_column + i]) / scale;
    codes[row * kept_columns + i] = byte(pack_e4m3_pair(scaled, 0.0f));
  }
}

DEVICE float exact_step(float2 range) { return (range.y - range.x) / 15.0f; }
DEVICE float clip_to_nibble(float x) { return fminf(fmaxf(x, 0.0f), 15.0f); }

// The sixteen values of a group, from its lowest and highest weight and its row's factor.
struct Levels {
  float scale, step, zero;

  DEVICE Levels(float2 range, float factor) {
    scale = at_least(to_float(from_float<f16>(exact_step(range) / factor)), LEAST_FLOAT16);
    step = at_least(scale * factor, LEAST_FLOAT32);
    zero = clip_to_nibble(rintf(-range.x / step));
  }

  DEVICE u32 code(float weight) const { return u32(clip_to_nibble(rintf(weight / step) + zero)); }
};

// A block for each row. Each of the kept groups lies within one of the row's groups.
template <typename T>
__global__ void round_to_int4(byte* codes, f16* scales, byte* zeros, float* row_factors,
                              const T* weights, int columns, int first_column, int kept_columns,
                              int group_size, int kept_group_size) {
  extern __shared__ float2 ranges[];
  wait_for_inputs();
  const i64 row = blockIdx.x;
  weights += row * columns;
  u32 largest_step = 0;
  for (int group = warp_id(); group * group_size < columns; group += blockDim.x / WARP) {
    const int end = min(columns, (group + 1) * group_size);
    float lowest = 0.0f, highest = 0.0f;
    for (int column = group * group_size + lane_id(); column < end; column += WARP) {
      const float weight = to_float(weights[column]);
      lowest = fminf(lowest, weight);
      highest = fmaxf(highest, weight);
      if (weight != weight) largest_step = magnitude_bits(weight);
    }
    const float2 range = make_float2(-warp_max(-lowest), warp_max(highest));
    if (lane_id() == 0) ranges[group] = range;
    largest_step = max(largest_step, magnitude_bits(exact_step(range)));
  }
  // The reduction's barriers also publish `ranges`.
  const float factor = at_least(__uint_as_float(block_max_bits(largest_step)), LEAST_FLOAT32);
  if (threadIdx.x == 0) row_factors[row] = factor;

  const int kept_groups = ceil_div(kept_columns, kept_group_size);
  for (int group = threadIdx.x; group < kept_groups; group += blockDim.x) {
    const Levels levels(ranges[(first_column + group * kept_group_size) / group_size], factor);
    scales[row * kept_groups + group] = from_float<f16>(levels.scale);
    zeros[row * kept_groups + group] = byte(levels.zero);
  }
  const int width = ceil_div(kept_columns, 2);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    u32 pair = 0;
    for (int half = 0; half < 2 && 2 * i + half < kept_columns; ++half) {
      const int column = first_column + 2 * i + half;
      const Levels levels(ranges[column / group_size], factor);
      pair |= levels.code(to_float(weights[column])) << 4 * half;
    }
    codes[row * width + i] = pair;
  }
}

// AWQ's words are [columns, rows / 8], with the even rows in the low half of each. GPTQ's are
// [columns / 8, rows].
template <bool IS_AWQ>
DEVICE u32 stored_code(const u32* words, i64 stride, int row, int column) {
  const u32 word = IS_AWQ ? words[column * stride + row / 8] : words[column / 8 * stride + row];
  const int place = IS_AWQ ? row % 8 / 2 + row % 2 * 4 : column % 8;
  return word >> 4 * place & 15;
}

// A block for each tile of `codes`, which its warps read down the rows and write along them.
template <bool IS_AWQ>
__global__ void transpose_codes(byte* codes, const u32* words, i64 stride, int first_row,
                                int kept_rows, int first_column, int kept_columns) {
  __shared__ u32 tile[TILE][TILE + 1];
  wait_for_inputs();
  const int top = blockIdx.x * TILE, left = blockIdx.y * TILE, warps = blockDim.x / WARP;
  for (int i = warp_id(); i < TILE; i += warps) {
    const int row = top + lane_id(), column = 2 * (left + i);
    u32 pair = 0;
    for (int half = 0; half < 2 && row < kept_rows && column + half < kept_columns; ++half) {
      pair |= stored_code<IS_AWQ>(words, stride, first_row + row, first_column + column + half)
              << 4 * half;
    }
    tile[lane_id()][i] = pair;
  }
  __syncthreads();
  const int width = ceil_div(kept_columns, 2);
  for (int i = warp_id(); i < TILE; i += warps) {
    if (top + i < kept_rows && left + lane_id() < width) {
      codes[i64(top + i) * width + left + lane_id()] = tile[i][lane_id()];
    }
  }
}

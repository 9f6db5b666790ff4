// Multiplies each head by its own rows W of the matrix that expands latents: x W to fold the keys'
// rows into a query, and x W^T to unfold a value from a weighted sum of latents.
//
//   x [tokens, heads, INNER or more]    out [tokens, heads, columns or more]
//
// Bound by latency, since long runs of tokens expand the cache instead.
#include "../attention/attention.cuh"
#include "../linear/lora.cuh"
#include "latent.cuh"

constexpr int TOKENS = 32, COLUMNS = 64, THREADS = 128;

// Head h of x has the rows of the matrix from first + h * step on.
struct OwnRows {
  i64 first, step, latent;

  DEVICE i64 of(int head) const { return first + head * step; }
};

// Beyond `rows` and `columns` of the source, the tile gets zeros.
template <int ROWS, int SIZE, typename T>
DEVICE void copy_tile(Tile<ROWS, SIZE> tile, const T* source, i64 stride, int rows, int columns) {
  for (int i = threadIdx.x; i < ROWS * SIZE / 8; i += THREADS) {
    const int row = i / (SIZE / 8), chunk = i % (SIZE / 8);
    copy_async(tile.at(row, chunk), source + row * stride + 8 * chunk,
               row < rows && 8 * chunk < columns);
  }
}

// The `copied` values of x after its INNER follow the product in `out`.
//
//   grid (ceil(tokens / TOKENS), ceil(columns / COLUMNS), heads)
template <typename T, int INNER, bool FOLDS>
__global__ void __launch_bounds__(THREADS)
    head_product(HeadRows<T> out, HeadRows<const T> x, int tokens, int columns, int copied,
                 OwnRows own, const T* matrix, bool matrix_is_final) {
  constexpr int DEPTH = 16 * ceil_div(INNER, 16);
  using Inputs = Tile<TOKENS, DEPTH>;
  extern __shared__ __align__(128) char tiles[];
  const Inputs inputs{shared_address(tiles)};
  const Tile<FOLDS ? DEPTH : COLUMNS, FOLDS ? COLUMNS : DEPTH> weights{inputs.start +
                                                                       Inputs::BYTES};
  const int first_token = blockIdx.x * TOKENS, first_column = blockIdx.y * COLUMNS;
  const int head = blockIdx.z, own_tokens = min(TOKENS, tokens - first_token);
  if (!matrix_is_final) wait_for_inputs();
  matrix += own.of(head) * own.latent;
  if constexpr (FOLDS) {
    copy_tile(weights, matrix + first_column, own.latent, INNER, columns - first_column);
  } else {
    copy_tile(weights, matrix + first_column * INNER, INNER, columns - first_column, INNER);
  }
  wait_for_inputs();
  copy_tile(inputs, x.at(first_token, head), x.token_stride, own_tokens, INNER);
  commit_copies();
  for (int i = threadIdx.x; blockIdx.y == 0 && 8 * i < own_tokens * copied; i += THREADS) {
    const int token = first_token + 8 * i / copied, column = 8 * i % copied;
    Vector<T>::load(x.at(token, head) + INNER + column)
        .store(out.at(token, head) + columns + column);
  }
  wait_copies<0>();
  __syncthreads();

  // A warp makes 16 columns.
  const int lane = lane_id();
  float sums[TOKENS / 16][2][4] = {};
#pragma unroll 8
  for (int step = 0; step < DEPTH / 16; ++step) {
    u32 b[4];
    if constexpr (FOLDS) {
      load_matrices_transposed(b, weights.at(16 * step + lane % 16, 2 * warp_id() + lane / 16));
    } else {
      load_matrices(b,
                    weights.at(16 * warp_id() + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 16; ++i) {
      u32 a[4];
      load_matrices(a, inputs.at(16 * i + lane % 16, 2 * step + lane / 16));
      multiply_add<T>(sums[i][0], a, b[0], b[1]);
      multiply_add<T>(sums[i][1], a, b[2], b[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 4; ++i) {
    const int token = i / 4 * 16 + i % 2 * 8 + lane / 4;
    const int column = first_column + 16 * warp_id() + i / 2 % 2 * 8 + lane % 4 * 2;
    const float* pair = sums[i / 4][i / 2 % 2] + i % 2 * 2;
    if (token >= own_tokens || column >= columns) continue;
    *reinterpret_cast<u32*>(out.at(first_token + token, head) + column) =
        pack_pair<T>(pair[0], pair[1]);
  }
}

// Adds to `out` what each token's adapter adds to that product.
//
//   grid (tokens, heads)
template <typename T>
__global__ void __launch_bounds__(THREADS)
    head_lora(HeadRows<T> out, HeadRows<const T> x, int inner, int columns, bool folds, OwnRows own,
              const int* slots, const LoraPart<T>* table) {
  __shared__ float low[MAX_RANK];
  wait_for_inputs();
  const int token = blockIdx.x, head = blockIdx.y, slot = slots[token];
  if (slot < 0) return;
  const LoraPart<T> part = table[slot * MAX_PARTS];
  auto factor = [&](bool of_latent, int i, int rank) {
    return to_float(of_latent ? part.a[rank * own.latent + i]
                              : part.b[(own.of(head) + i) * part.rank + rank]);
  };
  for (int rank = warp_id(); rank < part.rank; rank += THREADS / WARP) {
    float sum = 0.0f;
    for (int i = lane_id(); i < inner; i += WARP) {
      sum += to_float(x.at(token, head)[i]) * factor(!folds, i, rank);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) low[rank] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < columns; i += THREADS) {
    T& value = out.at(token, head)[i];
    float sum = to_float(value);
    for (int rank = 0; rank < part.rank; ++rank) sum += low[rank] * factor(folds, i, rank);
    value = from_float<T>(sum);
  }
}

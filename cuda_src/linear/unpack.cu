// Rows of a quantised matrix as T, for cuBLAS. Its groups may have any size.
//
//   out [rows, columns]    grid (ceil(columns / 8 / threads), ceil(rows / ROWS))
//
// A thread makes one 16-byte vector in each of ROWS rows. Bound by memory bandwidth.
#include "packed.cuh"

constexpr int ROWS = 4;

// The matrix counts its groups as if they were single columns.
template <typename T, Codes CODES, typename Scale>
__global__ void unpack(T* out, PackedMatrix<T, CODES, Scale, 0> matrix, int group_size,
                       int first_row, int rows) {
  wait_for_inputs();
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
  if (column >= matrix.columns) return;
  auto row_of = [&](int i) { return min(int(blockIdx.y) * ROWS + i, rows - 1); };
  uint2 words[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const auto* codes = matrix.codes + i64(first_row + row_of(i)) * matrix.row_bytes();
    if constexpr (CODES == FP8) {
      words[i] = *reinterpret_cast<const uint2*>(codes + column);
    } else {
      words[i].x = *reinterpret_cast<const u32*>(codes + column / 2);
    }
  }

  auto unpack_rows = [&](auto group_of) {
    Vector<T> results[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int row = first_row + row_of(i);
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const auto group = matrix.group(row, group_of(j));
        const float2 pair =
            unpack_pair<T>(CODES == FP8 ? group.from_bytes(words[i].x, words[i].y, j & 6)
                                        : group.from_word(words[i].x, j % 4));
        const bool is_second = CODES == FP8 ? j % 2 : j / 4;
        values[j] = (is_second ? pair.y : pair.x) * (group.scale * matrix.factor(row));
      }
      results[i] = Vector<T>::pack(values);
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) results[i].store(out + row_of(i) * matrix.columns + column);
  };
  if (group_size % 8 == 0) {
    unpack_rows([group = column / group_size](int) { return group; });
  } else {
    unpack_rows([&](int j) { return (column + j) / group_size; });
  }
}

// Rounds x, or norm(x), to E4M3, with a scale for each token or for each 128 columns of a token.
//
//   x [tokens, features]    codes [padded tokens, features]    scales [groups, padded tokens]
//   grid padded tokens; threads * VECTORS * 8 >= features
//
// A block takes one token and keeps it in registers, so all its loads are in flight together and
// x is read once. Bound by memory bandwidth.
#include "../fp8.cuh"
#include "norm.cuh"

constexpr int GROUP = 128;
constexpr float LEAST_SCALE = 0x1p-100f;  // for a group of zeros

// Passes over NaN, which its own code carries into the product. Compares in pairs, since unpacked
// values would stay in registers until they are rounded.
template <typename T>
DEVICE float largest_magnitude(Vector<T> vector) {
  const u32 pairs[4] = {vector.bits.x, vector.bits.y, vector.bits.z, vector.bits.w};
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 magnitudes = pairs[i] & 0x7fff7fffu;
    if constexpr (same_type<T, bf16>) {
      asm("max.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(magnitudes));
    } else {
      asm("max.f16x2 %0, %0, %1;" : "+r"(largest) : "r"(magnitudes));
    }
  }
  const float2 halves = unpack_pair<T>(largest);
  return fmaxf(halves.x, halves.y);
}

template <typename T>
DEVICE uint2 round_vector(Vector<T> vector, float factor) {
  float values[8];
  vector.unpack(values);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= factor;
  return make_uint2(pack_e4m3_quad(values[0], values[1], values[2], values[3]),
                    pack_e4m3_quad(values[4], values[5], values[6], values[7]));
}

template <typename T, bool NORMED, bool GROUPED, int VECTORS>
__global__ void __launch_bounds__(1024)
    quantize(unsigned char* codes, float* scales, const T* x, int tokens, const T* weight,
             const T* bias, int features, float eps, float offset) {
  const Norm<T> norm{weight, bias, features, eps, offset};
  start_next_kernel();
  if constexpr (NORMED) norm.prefetch_weight();
  wait_for_inputs();
  const int token = blockIdx.x;
  const i64 first = i64(token) * features;
  auto column_of = [](int v) { return int(v * blockDim.x + threadIdx.x) * 8; };

  Vector<T> row[VECTORS] = {};
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    if (token < tokens && column_of(v) < features)
      row[v] = Vector<T>::load(x + first + column_of(v));
  }

  if constexpr (NORMED) {
    const auto moments = norm.measure([&](auto visit) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        if (column_of(v) < features) visit(row[v]);
      }
    });
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      if (column_of(v) >= features) continue;
      float values[8];
      row[v].unpack(values);
      norm.apply(moments, column_of(v), values);
      row[v] = Vector<T>::pack(values);
    }
  }

  float largest = 0.0f;
  if constexpr (!GROUPED) {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) largest = fmaxf(largest, largest_magnitude(row[v]));
    largest = block_reduce<float, warp_max<WARP>>(largest);
  }
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    if constexpr (GROUPED) largest = warp_max<GROUP / 8>(largest_magnitude(row[v]));
    const float scale = fmaxf(largest * (1.0f / E4M3_MAX), LEAST_SCALE);
    const float factor = __frcp_rn(scale);
    const int column = column_of(v);
    if (column < features) {
      *reinterpret_cast<uint2*>(codes + first + column) = round_vector(row[v], factor);
      const bool starts_group = GROUPED ? column % GROUP == 0 : column == 0;
      if (starts_group) scales[column / GROUP * gridDim.x + token] = scale;
    }
  }
}

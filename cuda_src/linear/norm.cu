// out = norm(x) + residual: RMSNorm or, with a bias, LayerNorm. The gain is offset + weight.
//
//   x, residual, out [tokens, features]    grid tokens
//
// A block takes one token. Only its first pass reaches memory; the later ones find the row in L1.
#include "../common.cuh"

template <typename T>
__global__ void normalize(T* out, const T* x, const T* residual, const T* weight, const T* bias,
                          int features, float eps, float offset) {
  start_next_kernel();
  for (int column = threadIdx.x * 8; column < features; column += blockDim.x * 8) {
    prefetch(weight + column);
  }
  wait_for_inputs();
  const i64 first = i64(blockIdx.x) * features;
  auto sum_over_row = [&](auto term) {
    float total = 0.0f, values[8];
    for (int column = threadIdx.x * 8; column < features; column += blockDim.x * 8) {
      Vector<T>::load(x + first + column).unpack(values);
#pragma unroll
      for (int i = 0; i < 8; ++i) total += term(values[i]);
    }
    return block_sum(total);
  };
  const float mean = bias ? sum_over_row([](float value) { return value; }) / features : 0.0f;
  const float squares = sum_over_row([&](float value) { return (value - mean) * (value - mean); });
  const float inverse_deviation = rsqrtf(squares / features + eps);

  for (int column = threadIdx.x * 8; column < features; column += blockDim.x * 8) {
    float values[8], scale[8], shift[8] = {}, skipped[8] = {};
    Vector<T>::load(x + first + column).unpack(values);
    Vector<T>::load(weight + column).unpack(scale);
    if (bias) Vector<T>::load(bias + column).unpack(shift);
    if (residual) Vector<T>::load(residual + first + column).unpack(skipped);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] =
          (values[i] - mean) * inverse_deviation * (offset + scale[i]) + shift[i] + skipped[i];
    }
    Vector<T>::pack(values).store(out + first + column);
  }
}

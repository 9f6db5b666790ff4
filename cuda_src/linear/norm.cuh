// RMSNorm or, with a bias, LayerNorm, of a row that one block holds. The gain is offset + weight.
#pragma once
#include "../common.cuh"

template <typename T>
struct Norm {
  const T* weight;
  const T* bias;
  int features;
  float eps, offset;

  struct Moments {
    float mean, inverse_deviation;
  };

  DEVICE void prefetch_weight() const {
    for (int column = threadIdx.x * 8; column < features; column += blockDim.x * 8) {
      prefetch(weight + column);
    }
  }

  // The whole block calls it. for_each_vector(visit) shows `visit` this thread's share of the row.
  template <typename Walk>
  DEVICE Moments measure(Walk for_each_vector) const {
    auto sum_over_row = [&](auto term) {
      float total = 0.0f;
      for_each_vector([&](Vector<T> vector) {
        float values[8];
        vector.unpack(values);
#pragma unroll
        for (int i = 0; i < 8; ++i) total += term(values[i]);
      });
      return block_sum(total);
    };
    const float mean = bias ? sum_over_row([](float value) { return value; }) / features : 0.0f;
    const float squares =
        sum_over_row([&](float value) { return (value - mean) * (value - mean); });
    return {mean, rsqrtf(squares / features + eps)};
  }

  DEVICE void apply(Moments row, int column, float (&values)[8]) const {
    float scale[8], shift[8] = {};
    Vector<T>::load(weight + column).unpack(scale);
    if (bias) Vector<T>::load(bias + column).unpack(shift);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = (values[i] - row.mean) * row.inverse_deviation * (offset + scale[i]) + shift[i];
    }
  }
};

// What a linear layer does after its product: scale act(product + bias + delta) + residual.
#pragma once
#include "activation.cuh"

template <typename T>
struct Epilogue {
  T* out;  // [tokens, out_features], like the residual
  const T* bias;
  const T* delta;  // [tokens, out_features, or twice that if gated]
  const T* residual;
  i64 out_features, activation, gated;

  // Writes eight columns. load(values, is_up) gives their product, or that of their up projection.
  template <typename Load>
  DEVICE void finish(i64 token, int column, float scale, Load load) const {
    auto biased = [&](float (&values)[8], int is_up) {
      const int row = is_up * out_features + column;
      load(values, is_up);
      add_if_given(values, bias, row);
      add_if_given(values, delta, token * (gated + 1) * out_features + row);
    };
    float values[8], up[8], skipped[8] = {};
    add_if_given(skipped, residual, token * out_features + column);
    biased(values, 0);
    if (gated) biased(up, 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float activated = activate(Activation(activation), values[i]);
      values[i] = scale * activated * (gated ? up[i] : 1.0f) + skipped[i];
    }
    Vector<T>::pack(values).store(out + token * out_features + column);
  }

 private:
  static DEVICE void add_if_given(float (&values)[8], const T* array, i64 index) {
    if (array == nullptr) return;
    float addend[8];
    Vector<T>::load(array + index).unpack(addend);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += addend[i];
  }
};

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

  // Apart from `finish`, so that it can be read long before.
  DEVICE Vector<T> read_residual(i64 token, int column) const {
    return residual ? Vector<T>::load(residual + token * out_features + column) : Vector<T>{};
  }

  // Writes eight columns. load(values, is_up) gives their product, or that of their up projection.
  template <typename Load>
  DEVICE void finish(i64 token, int column, float scale, Vector<T> own_residual, Load load) const {
    auto biased = [&](float (&values)[8], int is_up) {
      const int row = is_up * out_features + column;
      load(values, is_up);
      add_if_given(values, bias, row);
      add_if_given(values, delta, token * (gated + 1) * out_features + row);
    };
    float values[8], up[8], skipped[8];
    own_residual.unpack(skipped);
    biased(values, 0);
    if (gated) biased(up, 1);
    activate(Activation(activation), values);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = scale * values[i] * (gated ? up[i] : 1.0f) + skipped[i];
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

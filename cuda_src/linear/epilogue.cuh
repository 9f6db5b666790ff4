// What a linear layer does after its product: scale act(product + bias + delta) + residual.
#pragma once
#include "../experts/tiles.cuh"
#include "activation.cuh"

template <typename T>
struct Epilogue {
  T* out;  // [tokens, out_features], like the residual
  const T* bias;
  const T* delta;  // [tokens, out_features, or twice that if gated]
  const T* residual;
  i64 out_features, activation, gated;
  ClampedGlu clamp;

  DEVICE int rows() const { return (gated ? 2 : 1) * int(out_features); }

  // Experts have neither a delta nor a residual.
  DEVICE void move_to(const ExpertTile& tile) {
    out += tile.first_output * out_features;
    if (bias) bias += tile.expert * rows();
  }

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
    if (gated && clamp.limit) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = clamp(values[i], up[i]), up[i] = 1.0f;
    } else {
      activate(Activation(activation), values);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = scale * values[i] * (gated ? up[i] : 1.0f) + skipped[i];
    Vector<T>::pack(values).store(out + token * out_features + column);
  }

  // The same for one column of any row length. product(is_up) gives the product.
  template <typename Out, typename Product>
  DEVICE void finish_one(i64 token, int column, float scale, Product product) const {
    auto value_of = [](const T* array, i64 index) { return array ? to_float(array[index]) : 0.0f; };
    auto biased = [&](int is_up) {
      const int row = is_up * out_features + column;
      return value_of(bias, row) + value_of(delta, token * (gated + 1) * out_features + row) +
             product(is_up);
    };
    const i64 index = token * out_features + column;
    const float skipped = value_of(residual, index);
    const float first = biased(0), up = gated ? biased(1) : 1.0f;
    const float value =
        clamp.limit ? clamp(first, up) : activate(Activation(activation), first) * up;
    reinterpret_cast<Out*>(out)[index] = from_float<Out>(scale * value + skipped);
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

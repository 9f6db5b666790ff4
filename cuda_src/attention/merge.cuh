// The state of attention over some of the keys, and how such states join.
//
// A part is (o, max, sum): the normalised output, the largest score, and the sum of
// exp(score - max). A part with sum 0 or an infinite max is empty, whatever its output holds.
#pragma once
#include "../common.cuh"

template <int SIZE>
struct AttentionState {
  float max = minus_infinity();
  float sum = 0.0f;
  float weighted[SIZE] = {};  // the output times `sum`

  static DEVICE bool is_empty(float2 stats) { return stats.y == 0.0f || isinf(stats.x); }

  DEVICE void raise_max(float new_max) {
    const float shrink = new_max == max ? 1.0f : __expf(max - new_max);
    max = new_max;
    sum *= shrink;
#pragma unroll
    for (int i = 0; i < SIZE; ++i) weighted[i] *= shrink;
  }

  template <typename T, int PARTS>
  DEVICE void add(const Vector<T> (&outputs)[PARTS], const float2 (&stats)[PARTS]) {
    float new_max = max;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      if (!is_empty(stats[part])) new_max = fmaxf(new_max, stats[part].x);
    }
    raise_max(new_max);
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      // A zero weight alone would not do for an empty part: 0 * NaN is NaN.
      const bool empty = is_empty(stats[part]);
      const float weight = empty ? 0.0f : stats[part].y * __expf(stats[part].x - max);
      float values[SIZE];
      (empty ? Vector<T>{} : outputs[part]).unpack(values);
      sum += weight;
#pragma unroll
      for (int i = 0; i < SIZE; ++i) weighted[i] = fmaf(weight, values[i], weighted[i]);
    }
  }

  DEVICE void add_sink(float logit) {
    if (logit == minus_infinity()) return;
    raise_max(fmaxf(max, logit));
    sum += __expf(logit - max);
  }

  // Joins the states of the `ways` lanes that lie WARP / ways apart.
  DEVICE void join_lanes(int ways) {
    float new_max = max;
    for (int step = WARP / ways; step < WARP; step *= 2) {
      new_max = fmaxf(new_max, __shfl_xor_sync(ALL_LANES, new_max, step));
    }
    raise_max(new_max);
    for (int step = WARP / ways; step < WARP; step *= 2) {
      sum += __shfl_xor_sync(ALL_LANES, sum, step);
#pragma unroll
      for (int i = 0; i < SIZE; ++i) weighted[i] += __shfl_xor_sync(ALL_LANES, weighted[i], step);
    }
  }

  template <typename T>
  DEVICE void store(T* target, float scale = 1.0f) const {
    const float factor = sum == 0.0f ? 0.0f : __fdividef(scale, sum);
    float values[SIZE];
#pragma unroll
    for (int i = 0; i < SIZE; ++i) values[i] = weighted[i] * factor;
    if constexpr (SIZE == Vector<T>::SIZE) {
      Vector<T>::pack(values).store(target);
    } else {
      static_assert(SIZE == 4, "float32 parts, narrowed");
      *reinterpret_cast<uint2*>(target) =
          make_uint2(pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]));
    }
  }
};

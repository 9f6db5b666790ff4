// The activations of `linear`, numbered as in kernels/linear.py.
#pragma once
#include "../common.cuh"

enum Activation : int { IDENTITY, SILU, GELU, GELU_TANH, RELU };

// Kept out of line: it is long, and few models use it.
__device__ __noinline__ float exact_gelu(float x) { return 0.5f * x * erfcf(-0.70710678f * x); }

DEVICE float activate(Activation activation, float x) {
  if (activation == IDENTITY) return x;
  if (activation == GELU) return exact_gelu(x);
  if (activation == RELU) return x < 0.0f ? 0.0f : x;
  // SiLU is x sigmoid(x), and GELU's approximation is x (1 + tanh(u)) / 2 = x sigmoid(2 u).
  const float argument = activation == SILU ? x : 1.59576912f * x * (1.0f + 0.044715f * x * x);
  return __fdividef(x, 1.0f + __expf(-argument));
}

// As in kernels/arguments.py. With a limit of 0, the layer has its activation instead.
struct ClampedGlu {
  float limit, alpha;

  DEVICE float operator()(float gate, float up) const {
    gate = fminf(gate, limit);
    return (fminf(fmaxf(up, -limit), limit) + 1.0f) *
           __fdividef(gate, 1.0f + __expf(-alpha * gate));
  }
};

// The common ones branch once for all the values.
DEVICE void activate(Activation activation, float (&values)[8]) {
  auto apply = [&](Activation chosen) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = activate(chosen, values[i]);
  };
  if (activation == SILU) {
    apply(SILU);
  } else if (activation != IDENTITY) {
    apply(activation);
  }
}

// The table of a LoraBank in kernels/arguments.py: MAX_PARTS of these for each adapter slot.
#pragma once
#include "../common.cuh"

constexpr int MAX_PARTS = 4, MAX_RANK = 256;

template <typename T>
struct LoraPart {
  const T* a;  // [rank, in_features]
  const T* b;  // [rows, rank]
  i64 rank, first_row, rows;
};

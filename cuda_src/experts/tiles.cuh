// Lets a kernel of linear/ multiply each row of x by one of many matrices, which lie one after the
// other in W. A tile is a few neighbouring rows with one expert, and grid.z counts the tiles.
#pragma once
#include "../common.cuh"

struct ExpertTile {
  int expert, first_input, first_output, tokens;
};

struct ExpertTiles {
  const int* experts;  // -1 for a spare tile
  // A tile's first row, and how many it has. Without them, tile i makes row i from row i / slots.
  const int2* rows;
  i64 slots;
  i64 is_final;  // before the kernel ahead lets this one start, so that W can be read early

  // A layer without experts is one tile. A block whose tile has no tokens must return.
  template <bool EXPERTS>
  DEVICE ExpertTile own(int all_tokens) const {
    if constexpr (!EXPERTS) return {0, 0, 0, all_tokens};
    if (!is_final) wait_for_inputs();
    const int index = blockIdx.z, expert = experts[index];
    if (expert < 0 && index == 0) wait_for_inputs();
    if (expert < 0) return {};
    if (rows == nullptr) return {expert, index / int(slots), index, 1};
    const int2 run = rows[index];
    return {expert, run.x, run.x, run.y};
  }
};

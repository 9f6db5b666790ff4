// Makes the plan of plan.cuh from a batch's rows and positions, once for all layers alike.
//
//   grid 1
//
// A run is two or more tokens of one row at consecutive positions, or of padding. Prefill takes the
// runs, and decode the other tokens. Work is counted in rounds, of as many pages as a block reads
// at once. An item with far more rounds than a block's fair share is split, and the others are
// sorted roughly by their rounds. The order within a bucket varies, but no result depends on it.
#include "plan.cuh"

enum Tokens : int { ALL, SINGLES, RUNS };

struct Sharing {
  i64 blocks, round_pages;
  // An item is never split below `least_rounds`. Above `ample_rounds`, where a task's fixed cost is
  // small, each block's share is cut into `turns`, so that the blocks end close together.
  i64 least_rounds, ample_rounds, turns;
  // Starting a task is slow. If the tasks are more than the blocks, and on average have at most so
  // many pages, a block works as two teams, one of which reads while the other starts.
  i64 team_pages;
  // Where a few late tasks cannot use the whole GPU, parts are rather a little longer than a share.
  i64 rounds_down;

  DEVICE int part_rounds(i64 total) const {
    const i64 share = (total + blocks - 1) / blocks;
    return max(max((share + turns - 1) / turns, min(share, ample_rounds)), least_rounds);
  }
};

DEVICE bool continues_run(const TokenBatch& batch, int token) {
  if (token <= 0 || token >= batch.tokens) return false;
  const int row = batch.row_of(token);
  return row == batch.row_of(token - 1) &&
         (row < 0 || batch.positions[token] == batch.positions[token - 1] + 1);
}

// Calls visit(item) for each unsplit item, in the thread of its last token.
template <typename Visit>
DEVICE void for_each_item(const TokenBatch& batch, const Window& window, Tokens wanted,
                          int tile_tokens, Visit visit) {
  __shared__ int last_starts[WARP];  // of a run, in each warp
  int carried_start = 0;
  for (int first = 0; first < batch.tokens; first += blockDim.x) {
    const int token = first + threadIdx.x;
    int start = token;
    if (wanted != ALL) {
      start = continues_run(batch, token) ? carried_start : token;
      for (int step = 1; step < WARP; step *= 2) {
        start = max(start, __shfl_up_sync(ALL_LANES, start, step));
      }
      if (lane_id() == WARP - 1) last_starts[warp_id()] = start;
      __syncthreads();
      const int of_warp = lane_id() < blockDim.x / WARP ? last_starts[lane_id()] : 0;
      start = max(start, __reduce_max_sync(ALL_LANES, lane_id() < warp_id() ? of_warp : 0));
      carried_start = __reduce_max_sync(ALL_LANES, of_warp);
      __syncthreads();
    }
    const bool ends_run = wanted == ALL || !continues_run(batch, token + 1);
    const bool is_single = ends_run && start == token;
    const int tokens = (token - start) % tile_tokens + 1;
    if (token < batch.tokens && is_single != (wanted == RUNS) &&
        (ends_run || tokens == tile_tokens)) {
      const int row = batch.row_of(token), last = batch.positions[token];
      const VisiblePages visible(batch, window, row, last - tokens + 1, last);
      visit(Item{token - tokens + 1, tokens, row, last - tokens + 1, 0, visible.count, 0, 1});
    }
  }
  __syncthreads();
}

__global__ void plan_attention(Plan plan, TokenBatch batch, Window window, Tokens wanted,
                               Sharing sharing) {
  __shared__ u64 total, all_pages;
  __shared__ int items;
  __shared__ int places[1 + WARP];  // for the split items, and then for each bucket
  if (threadIdx.x == 0) total = all_pages = items = places[WARP] = 0;
  if (threadIdx.x < WARP) places[threadIdx.x] = 0;
  wait_for_inputs();
  __syncthreads();

  int teams = 1;
  if (sharing.team_pages && batch.tokens * plan.head_tiles > sharing.blocks) {
    for_each_item(batch, window, wanted, plan.tile_tokens, [&](Item item) {
      atomicAdd(&items, 1);
      atomicAdd(&all_pages, u64(item.end_page));
    });
    teams += items * plan.head_tiles > sharing.blocks && all_pages <= items * sharing.team_pages;
  }
  sharing.blocks *= teams;
  const int round_pages = sharing.round_pages / teams;
  auto each_item = [&](auto visit) {
    for_each_item(batch, window, wanted, plan.tile_tokens,
                  [&](Item item) { visit(item, ceil_div(item.end_page, round_pages)); });
  };
  // Starting and ending a task costs about a round.
  each_item([&](Item, int rounds) { atomicAdd(&total, u64(rounds + 1)); });
  const int part_rounds = sharing.part_rounds(total * plan.head_tiles);
  const int longest_whole = part_rounds + part_rounds / 2;
  auto parts_of = [&](int rounds) {
    if (rounds <= longest_whole) return 1;
    return sharing.rounds_down ? max(rounds / part_rounds, 2) : ceil_div(rounds, part_rounds);
  };
  auto take_place = [&](int rounds) {
    const int bucket = rounds > longest_whole ? 0 : WARP - rounds * (WARP - 1) / longest_whole;
    return atomicAdd(&places[bucket], parts_of(rounds));
  };

  each_item([&](Item, int rounds) { take_place(rounds); });
  if (warp_id() == 0) {
    const int split_items = places[0], own = places[1 + lane_id()];
    int end = own;
    for (int step = 1; step < WARP; step *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, step);
      if (lane_id() >= step) end += before;
    }
    __syncwarp();
    places[1 + lane_id()] = split_items + end - own;
    if (lane_id() == WARP - 1)
      places[0] = 0, *plan.counts = {split_items + end, split_items, 0, teams};
  }
  __syncthreads();

  each_item([&](Item item, int rounds) {
    const int first = take_place(rounds), pages = item.end_page;
    item.parts = parts_of(rounds);
    const int each = rounds / item.parts, longer_parts = rounds % item.parts;
    for (; item.part < item.parts; ++item.part, item.first_page = item.end_page) {
      const int own_rounds = each + (item.part < longer_parts);
      item.end_page = min(item.first_page + own_rounds * round_pages, pages);
      plan.items[first + item.part] = item;
    }
  });
}

// prefill_attention.cu for Hopper, with the structure of FlashAttention-3 (arXiv 2407.08608).
//
//   queries (HEAD_SIZE, heads, tokens), in boxes of (64, tile_heads, tile_tokens)
//   cache (HEAD_SIZE, PAGE_SIZE, rows), in boxes of (64, PAGE_SIZE, 1)    grid multiprocessors
//
// One warp claims tasks, and has the copy engine fetch their queries, keys and values. Two groups
// of four warps take 64 queries each. A group queues the scores of one round together with the
// weighted values of the round before, and then computes its softmax while the other group has the
// tensor cores. Bound by those, and for narrow heads by the exponentials.
#include "../pipeline.cuh"
#include "../warpgroup.cuh"
#include "attention.cuh"

constexpr int GROUPS = 2, QUERIES = 64 * GROUPS;

template <typename T, int HEAD_SIZE, int KEYS, int STAGES>
struct Buffers {
  using QueryTile = Tile<QUERIES, HEAD_SIZE>;
  using KeyTile = Tile<KEYS, HEAD_SIZE>;

  alignas(1024) char query_bytes[QueryTile::BYTES];
  char half_bytes[2][STAGES][KeyTile::BYTES];
  Pipeline<1> queries;
  Pipeline<STAGES> halves[2];  // keys and values
  Task task;                   // comes with its queries; a negative index ends the block

  DEVICE QueryTile query_tile() const { return {shared_address(query_bytes)}; }
  DEVICE KeyTile tile(int half, u32 round) const {
    return {shared_address(half_bytes[half][round % STAGES])};
  }
};

template <typename T, int HEAD_SIZE, int KEYS, int STAGES>
DEVICE void produce(Buffers<T, HEAD_SIZE, KEYS, STAGES>& shared, const Plan& plan,
                    const TokenBatch& batch, const Window& window, const PagedCache<T>& cache,
                    const TensorMap& cache_map, const TensorMap& query_map) {
  constexpr int PAGES = KEYS / PAGE_SIZE, SLABS = HEAD_SIZE / 64;
  const int tasks = plan.tasks(), own_page = lane_id() % PAGES, slab = lane_id() / PAGES;
  u32 round = 0, served = 0;
  for (int index = blockIdx.x; index < tasks; ++served) {
    const Task task(plan, index);
    const VisiblePages visible = task.pages(batch, window);
    int first_page = task.first_page;
    do {
      const int page = visible.page(first_page + own_page);
      // The map's second and third axes both step by one row. Starting `absent` rows along the
      // second and as many back on the third turns the page's last rows into zeros: they may hold
      // NaN, which a mask stops in keys but not in values.
      auto fetch = [&](int half, int valid_rows) {
        const int absent = PAGE_SIZE - (cache.holds(page) ? valid_rows : 0);
        const int row = ((page * 2 + half) * int(cache.kv_heads) + task.kv_head) * PAGE_SIZE;
        const auto tile = shared.tile(half, round);
        const u32 barrier = shared.halves[half].begin_filling(round, tile.BYTES);
        if (slab < SLABS) {
          copy_box(tile.at(PAGE_SIZE * own_page, 8 * slab), cache_map, barrier, 64 * slab, absent,
                   absent < PAGE_SIZE ? row - absent : 0);
        }
      };
      fetch(0, PAGE_SIZE);
      if (first_page == task.first_page) {
        shared.queries.wait_until_empty(served);
        if (lane_id() == 0) shared.task = task;
        const int bytes = int(plan.tile_tokens * plan.tile_heads) * HEAD_SIZE * sizeof(T);
        const u32 barrier = shared.queries.begin_filling(served, bytes);
        if (lane_id() < SLABS) {
          copy_box(shared.query_tile().at(0, 8 * lane_id()), query_map, barrier, 64 * lane_id(),
                   task.first_head, task.token);
        }
      }
      const int written =
          task.last_position() + 1 - visible.first_position(batch, first_page + own_page);
      fetch(1, min(max(written, 0), PAGE_SIZE));
      ++round, first_page += PAGES;
    } while (first_page < task.end_page);
    if (lane_id() == 0) index = plan.claim(tasks);
    index = __shfl_sync(ALL_LANES, index, 0);
  }
  shared.queries.wait_until_empty(served);
  if (lane_id() == 0) shared.task.index = -1;
  shared.queries.begin_filling(served, 0);
}

template <typename T, int HEAD_SIZE, int KEYS, int STAGES>
DEVICE void consume(Buffers<T, HEAD_SIZE, KEYS, STAGES>& shared, const AttentionOutput<T>& out,
                    const Plan& plan, const TokenBatch& batch, const Window& window, float scale) {
  using Softmax = OnlineSoftmax<T, HEAD_SIZE, KEYS>;
  using QueryTile = Tile<QUERIES, HEAD_SIZE>;
  using KeyTile = Tile<KEYS, HEAD_SIZE>;
  constexpr int PAGES = KEYS / PAGE_SIZE;
  const int group = warp_group_id(), first_query = 16 * warp_id();
  const u64 queries = matrix_descriptor(shared.query_tile().at(64 * group, 0));
  // The groups take turns to queue their products.
  auto await_turn = [&] { named_barrier_wait(1 + group, GROUPS * WARP_GROUP); };
  auto pass_turn = [&] { named_barrier_arrive(1 + (group + 1) % GROUPS, GROUPS * WARP_GROUP); };
  if (group == GROUPS - 1) pass_turn();

  u32 round = 0;
  for (u32 served = 0;; ++served, ++round) {
    shared.queries.wait_until_full(served);
    const Task task = shared.task;
    if (task.index < 0) break;
    const VisiblePages visible = task.pages(batch, window);
    Softmax softmax;
    typename Softmax::Scores scores;
    typename Softmax::Weights weights;
    float shrink[2];
    int first_page = task.first_page;

    auto start_scores = [&] {
      const u64 keys = matrix_descriptor(shared.tile(0, round).start);
      shared.halves[0].wait_until_full(round);
      await_turn();
      begin_products();
      product_with_transposed<T, false>(scores, queries, keys);
#pragma unroll
      for (int chunk = 2; chunk < KeyTile::CHUNKS; chunk += 2) {
        product_with_transposed<T, true>(scores, queries + QueryTile{0}.at(0, chunk) / 16,
                                         keys + KeyTile{0}.at(0, chunk) / 16);
      }
      commit_products();
    };
    auto finish_scores = [&] {
      shared.halves[0].release(round);
      if (first_page + PAGES >= task.end_page) shared.queries.release(served);
      Softmax::mask_pages(scores, batch, window, task, visible, first_page, first_query);
      softmax.exponentiate(scores, shrink, scale);
      first_page += PAGES;
    };
    auto start_gathering = [&](u32 of_round) {
      const u64 values = matrix_descriptor(shared.tile(1, of_round).start, KeyTile::SLAB_BYTES);
      shared.halves[1].wait_until_full(of_round);
      pin_registers(softmax.output);
      begin_products();
#pragma unroll
      for (int page = 0; page < PAGES; ++page) {
        product_add<T>(softmax.output, weights[page], values + KeyTile{0}.at(16 * page, 0) / 16);
      }
      commit_products();
    };

    start_scores();
    pass_turn();
    wait_products<0>(scores);
    finish_scores();
    Softmax::narrow(weights, scores);
    while (first_page < task.end_page) {
      ++round;
      start_scores();
      start_gathering(round - 1);
      pass_turn();
      wait_products<1>(scores);
      finish_scores();
      wait_products<0>(softmax.output);
      shared.halves[1].release(round - 1);
      softmax.rescale(shrink);
      Softmax::narrow(weights, scores);
    }
    start_gathering(round);
    wait_products<0>(softmax.output);
    shared.halves[1].release(round);
    softmax.store_task(out, plan, task, first_query, scale);
  }
  if (group == 0) await_turn();  // leaves the barrier as it was found
}

template <typename T, int HEAD_SIZE, int KEYS, int STAGES>
__global__ void __launch_bounds__((GROUPS + 1) * WARP_GROUP, 1)
    prefill_attention_hopper(AttentionOutput<T> out, Plan plan, TokenBatch batch, Window window,
                             float scale, PagedCache<T> cache,
                             const __grid_constant__ TensorMap cache_map,
                             const __grid_constant__ TensorMap query_map) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<Buffers<T, HEAD_SIZE, KEYS, STAGES>*>(bytes);
  if (threadIdx.x == 0) {
    shared.queries.initialize(4 * GROUPS);
    shared.halves[0].initialize(4 * GROUPS);
    shared.halves[1].initialize(4 * GROUPS);
  }
  __syncthreads();
  wait_for_inputs();

  if (warp_group_id() == GROUPS) {
    give_up_registers<40>();
    if (warp_id() == 4 * GROUPS) produce(shared, plan, batch, window, cache, cache_map, query_map);
  } else {
    take_registers<232>();
    consume(shared, out, plan, batch, window, scale);
  }
}

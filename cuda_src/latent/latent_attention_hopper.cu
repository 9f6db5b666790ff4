// Attention over a latent cache for many heads or for runs of tokens, on Hopper.
//
//   queries [tokens, heads, KEY_SIZE]    grid multiprocessors
//
// A task of plan.cuh has at most 64 queries, whose sums fill the registers of two groups of four
// warps. So each group gathers half of the values' columns. Each also scores half of a round's
// keys, and the two swap their maxima and their weights. Bound by the tensor cores.
#include "../attention/attention.cuh"
#include "../warpgroup.cuh"
#include "latent.cuh"

constexpr int GROUPS = 2, QUERIES = 64, PAGES = 4, OWN_PAGES = PAGES / GROUPS;

template <typename T, int KEY_SIZE, int VALUE_SIZE, typename Cache = PagedCache<T>>
__global__ void __launch_bounds__(GROUPS* WARP_GROUP, 1)
    latent_attention_hopper(AttentionOutput<T> out, Plan plan, TokenBatch batch, Window window,
                            float scale, Cache cache, const T* queries, i64 query_stride) {
  constexpr int COLUMNS = VALUE_SIZE / GROUPS;
  static_assert(KEY_SIZE % 64 == 0 && PAGES * PAGE_SIZE == QUERIES);
  using Rows = Tile<QUERIES, KEY_SIZE>;  // of queries or of keys
  using Softmax = OnlineSoftmax<T, COLUMNS, OWN_PAGES * PAGE_SIZE>;
  struct Shared {
    alignas(1024) char queries[Rows::BYTES];
    char keys[2][Rows::BYTES];
    // A thread and its partner in the other group hold the same queries.
    uint4 weights[OWN_PAGES][GROUPS * WARP_GROUP];
    float2 of_queries[GROUPS * WARP_GROUP];
    int claimed;
  };
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<Shared*>(bytes);
  const Rows query_tile{shared_address(shared.queries)};
  const int group = warp_group_id(), partner = threadIdx.x ^ WARP_GROUP;
  const int first_query = warp_id() % 4 * 16, first_own = group * OWN_PAGES;
  auto keys_of = [&](int first_page) {
    return Rows{shared_address(shared.keys[first_page / PAGES % 2])};
  };
  auto swap_with_partner = [&](float first, float second) {
    shared.of_queries[threadIdx.x] = {first, second};
    __syncthreads();
    return shared.of_queries[partner];
  };
  wait_for_inputs();

  const int tasks = plan.tasks();
  for (int index = blockIdx.x; index < tasks; index = shared.claimed) {
    const Task task(plan, index);
    for (int query = threadIdx.x / 8; query < QUERIES; query += GROUPS * WARP_GROUP / 8) {
      const T* head =
          queries + task.token_of(query) * query_stride + task.head_of(query) * KEY_SIZE;
#pragma unroll
      for (int chunk = threadIdx.x % 8; chunk < Rows::CHUNKS; chunk += 8) {
        copy_async(query_tile.at(query, chunk), head + 8 * chunk, task.has(query));
      }
    }
    const VisiblePages visible = task.pages(batch, window);
    int looked_up = visible.page(task.first_page + first_own + lane_id() % OWN_PAGES);
    auto fetch = [&](int first_page) {
#pragma unroll
      for (int own = 0; own < OWN_PAGES; ++own) {
        const int page = first_own + own;
        const int written =
            task.last_position() + 1 - visible.first_position(batch, first_page + page);
        copy_latent_page<T, KEY_SIZE>(keys_of(first_page), page * PAGE_SIZE, cache,
                                      __shfl_sync(ALL_LANES, looked_up, own), written);
      }
      looked_up = visible.page(first_page + PAGES + first_own + lane_id() % OWN_PAGES);
    };
    fetch(task.first_page);
    commit_copies();

    Softmax softmax;
    for (int first_page = task.first_page; first_page < task.end_page; first_page += PAGES) {
      wait_copies<0>();
      show_stores_to_products();
      __syncthreads();
      const Rows keys = keys_of(first_page);
      const u64 all_queries = matrix_descriptor(query_tile.start);
      const u64 own_keys = matrix_descriptor(keys.at(first_own * PAGE_SIZE, 0));
      typename Softmax::Scores scores;
      begin_products();
      product_with_transposed<T, false>(scores, all_queries, own_keys);
#pragma unroll
      for (int step = 1; step < KEY_SIZE / 16; ++step) {
        const int offset = Rows{0}.at(0, 2 * step) / 16;
        product_with_transposed<T, true>(scores, all_queries + offset, own_keys + offset);
      }
      commit_products();
      if (first_page + PAGES < task.end_page) fetch(first_page + PAGES);
      commit_copies();
      wait_products<0>(scores);

      Softmax::mask_pages(scores, batch, window, task, visible, first_page + first_own,
                          first_query);
      const float2 elsewhere =
          swap_with_partner(softmax.max_with(scores, 0), softmax.max_with(scores, 1));
      float shrink[2];
      typename Softmax::Weights own, others;
      softmax.exponentiate(scores, shrink, scale, &elsewhere);
      Softmax::narrow(own, scores);
#pragma unroll
      for (int page = 0; page < OWN_PAGES; ++page) {
        const auto& [a, b, c, d] = own[page];
        shared.weights[page][threadIdx.x] = {a, b, c, d};
      }
      softmax.rescale(shrink);
      __syncthreads();
#pragma unroll
      for (int page = 0; page < OWN_PAGES; ++page) {
        const auto [a, b, c, d] = shared.weights[page][partner];
        others[page][0] = a, others[page][1] = b, others[page][2] = c, others[page][3] = d;
      }

      auto values_of = [&](int page) {
        const u32 start = keys.at(page * PAGE_SIZE, group * COLUMNS / 8);
        return matrix_descriptor(start, 1024, Rows::SLAB_BYTES);
      };
      pin_registers(own), pin_registers(others), pin_registers(softmax.output);
      begin_products();
#pragma unroll
      for (int page = 0; page < OWN_PAGES; ++page) {
        product_add<T>(softmax.output, own[page], values_of(first_own + page));
        product_add<T>(softmax.output, others[page], values_of(OWN_PAGES - first_own + page));
      }
      commit_products();
      wait_products<0>(softmax.output);
    }

    wait_copies<0>();
    const float2 other_sums = swap_with_partner(softmax.sum[0], softmax.sum[1]);
    softmax.sum[0] += other_sums.x, softmax.sum[1] += other_sums.y;
    if (threadIdx.x == 0) shared.claimed = plan.claim(tasks);
    if constexpr (is_fp8<Cache>) softmax.rescale({cache.key_scale, cache.key_scale});
    softmax.store_task(out, plan, task, first_query, scale, VALUE_SIZE, group * COLUMNS);
    __syncthreads();
  }
}

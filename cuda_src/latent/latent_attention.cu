// Attention of single tokens over a latent cache.
//
//   queries [tokens, heads, KEY_SIZE]    grid as many blocks as fit the GPU
//
// A task of plan.cuh has at most 16 queries. A block streams its pages through a ring. A key is too
// wide for one warp, so each of the four scores a quarter of its columns, all add up those scores,
// and each then gathers a quarter of the values' columns. Bound by memory bandwidth.
#include "../attention/attention.cuh"
#include "latent.cuh"

constexpr int WARPS = 4;

template <typename T, int KEY_SIZE, int VALUE_SIZE, int STAGES, typename Cache = PagedCache<T>>
__global__ void __launch_bounds__(WARPS* WARP, 3)
    latent_attention(AttentionOutput<T> out, Plan plan, bool planned_earlier, TokenBatch batch,
                     Window window, float scale, Cache cache, const T* queries, i64 query_stride) {
  // A warp's share of the values is whole slabs, so narrow ones leave warps idle.
  constexpr int COLUMNS = VALUE_SIZE < 64 ? VALUE_SIZE : 64 * ceil_div(VALUE_SIZE, 64 * WARPS);
  constexpr int STEPS = ceil_div(KEY_SIZE, 16 * WARPS);
  static_assert(VALUE_SIZE % COLUMNS == 0 && COLUMNS % 16 == 0);
  using Page = Tile<PAGE_SIZE, KEY_SIZE>;
  using Softmax = OnlineSoftmax<T, COLUMNS, PAGE_SIZE>;
  extern __shared__ __align__(128) char ring[];
  __shared__ float4 partial_scores[WARPS][2][WARP];
  __shared__ int claimed;
  if (planned_earlier) {
    start_next_kernel();
  } else {
    wait_for_inputs();
  }
  auto page_of = [&](int round) {
    return Page{shared_address(ring) + round % STAGES * Page::BYTES};
  };

  const int tasks = plan.tasks(), first_column = warp_id() * COLUMNS;
  for (int index = blockIdx.x; index < tasks; index = claimed) {
    const Task task(plan, index);
    const VisiblePages visible = task.pages(batch, window);
    const int rounds = task.end_page - task.first_page;
    int looked_up = visible.page(task.first_page + lane_id());  // for the next 32 rounds
    auto fetch = [&](int round) {
      if (round < rounds) {
        const int number = task.first_page + round;
        const int page = __shfl_sync(ALL_LANES, looked_up, round % WARP);
        const int written = task.position + 1 - visible.first_position(batch, number);
        copy_latent_page<T, KEY_SIZE>(page_of(round), 0, cache, page, written);
        if (round % WARP == WARP - 1) looked_up = visible.page(number + 1 + lane_id());
      }
      commit_copies();
    };
    wait_for_inputs();
#pragma unroll
    for (int round = 0; round < STAGES - 1; ++round) fetch(round);

    u32 query[STEPS][4];
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      const int head = lane_id() / 4 + i % 2 * 8;
      const int column = 16 * STEPS * warp_id() + i / 2 * 8 + lane_id() % 4 * 2;
      const T* pair =
          queries + task.token * query_stride + (task.first_head + head) * KEY_SIZE + column;
      const bool exists = head < task.heads && column < KEY_SIZE;
      query[i / 4][i % 4] = exists ? *reinterpret_cast<const u32*>(pair) : 0;
    }

    Softmax softmax;
    for (int round = 0; round < rounds; ++round) {
      wait_copies<STAGES - 2>();
      __syncthreads();
      fetch(round + STAGES - 1);
      const Page page = page_of(round);
      typename Softmax::Scores scores = {};
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        Softmax::score(scores, query[step], {page.start}, STEPS * warp_id() + step);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto& [a, b, c, d] = scores[i];
        partial_scores[warp_id()][i][lane_id()] = {a, b, c, d};
        a = b = c = d = 0.0f;
      }
      __syncthreads();
      if (first_column >= VALUE_SIZE) continue;
#pragma unroll
      for (int i = 0; i < 2 * WARPS; ++i) {
        const float4 part = partial_scores[i / 2][i % 2][lane_id()];
        auto& [a, b, c, d] = scores[i % 2];
        a += part.x, b += part.y, c += part.z, d += part.w;
      }
      const int first_key = visible.first_position(batch, task.first_page + round);
      Softmax::mask_page(scores, 0, first_key, window, task.position, task.position);
      softmax.gather(scores, {page.at(0, first_column / 8)}, scale);
    }

    if constexpr (is_fp8<Cache>) softmax.rescale({cache.key_scale, cache.key_scale});
    if (first_column < VALUE_SIZE) {
      softmax.store_task(out, plan, task, 0, scale, VALUE_SIZE, first_column);
    }
    __syncthreads();
    if (threadIdx.x == 0) claimed = plan.claim(tasks);
    __syncthreads();
  }
  if (blockIdx.x == 0) wait_for_inputs();
}

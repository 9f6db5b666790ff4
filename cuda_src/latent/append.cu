// Norms each token's latent, turns its rotary key, and appends both to a latent cache. The rotary
// parts of its queries are turned in place.
//
//   compressed [tokens, latent + 2 pairs]    grid tokens
//
// Bound by latency.
#include "latent.cuh"

constexpr int MOST_PAIRS = 64;

// `queries` starts at their rotary parts.
template <typename T, typename Cache = PagedCache<T>>
__global__ void append_latent(HeadRows<T> queries, int heads, const T* compressed, i64 stride,
                              Cache cache, TokenBatch batch, const T* gains, int latent, float eps,
                              const float* frequencies, int pairs, float rotary_scale,
                              bool neighbour_pairs) {
  __shared__ float cosines[MOST_PAIRS], sines[MOST_PAIRS];
  start_next_kernel();
  const int token = blockIdx.x, position = batch.positions[token], page = batch.own_page(token);
  if (const int pair = threadIdx.x; pair < pairs) {
    float sine, cosine;
    sincosf(position * frequencies[pair], &sine, &cosine);
    sines[pair] = sine * rotary_scale, cosines[pair] = cosine * rotary_scale;
  }
  if (64 * threadIdx.x < latent) prefetch(gains + 64 * threadIdx.x);
  __syncthreads();
  wait_for_inputs();

  compressed += token * stride;
  auto store = [&](int column, float value) {
    if (!cache.holds(page)) return;
    auto* row = latent_row(cache, page, position % PAGE_SIZE, latent + 2 * pairs);
    if constexpr (is_fp8<Cache>) {
      row[column].bits = pack_e4m3_pair(value * __frcp_rn(cache.key_scale), 0.0f);
    } else {
      row[column] = from_float<T>(value);
    }
  };
  float squares = 0.0f;
  for (int i = threadIdx.x; i < latent; i += blockDim.x) {
    squares += to_float(compressed[i]) * to_float(compressed[i]);
  }
  // The key counts as one more head.
  for (int i = threadIdx.x; i < (heads + 1) * pairs; i += blockDim.x) {
    const int head = i / pairs, pair = i % pairs;
    const int low = neighbour_pairs ? 2 * pair : pair, high = low + (neighbour_pairs ? 1 : pairs);
    T* query = queries.at(token, head);
    const T* source = head < heads ? query : compressed + latent;
    const float a = to_float(source[low]), b = to_float(source[high]);
    const float first = a * cosines[pair] - b * sines[pair];
    const float second = b * cosines[pair] + a * sines[pair];
    if (head < heads) {
      query[low] = from_float<T>(first), query[high] = from_float<T>(second);
    } else {
      store(latent + low, first), store(latent + high, second);
    }
  }
  const float inverse_rms = rsqrtf(block_sum(squares) / latent + eps);
  for (int i = threadIdx.x; i < latent; i += blockDim.x) {
    store(i, to_float(compressed[i]) * inverse_rms * to_float(gains[i]));
  }
}

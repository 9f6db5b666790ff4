// Normalises and rotates queries and keys, and appends keys and values to the paged cache.
//
//   qkv [tokens, heads + 2 kv_heads, HEAD_SIZE], whose queries are changed in place    grid tokens
//
// A block takes one token, and works out its angles and its place in the cache while the
// projection ahead still runs. A lane holds eight pairs of a head. Bound by latency in decoding,
// and by memory bandwidth in prefill.
#include "../paged_cache.cuh"
#include "fp8_cache.cuh"

// The first TURNED pairs are (i, i + TURNED). The dimensions that do not turn are paired up alike.
template <int HEAD_SIZE, int TURNED>
struct Pairs {
  static DEVICE int dimension(int pair, int side) {
    return pair < TURNED ? pair + side * TURNED : TURNED + pair + side * (HEAD_SIZE / 2 - TURNED);
  }

  // One side of eight pairs. As a rule they lie side by side.
  template <typename T>
  static DEVICE void load(const T* head, int first_pair, int side, float (&values)[8]) {
    if constexpr (TURNED % 8 == 0) {
      Vector<T>::load(head + dimension(first_pair, side)).unpack(values);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = to_float(head[dimension(first_pair + i, side)]);
    }
  }

  template <typename T>
  static DEVICE void store(T* head, int first_pair, int side, const float (&values)[8]) {
    if constexpr (TURNED % 8 == 0) {
      Vector<T>::pack(values).store(head + dimension(first_pair, side));
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) head[dimension(first_pair + i, side)] = from_float<T>(values[i]);
    }
  }

  static DEVICE void store_codes(e4m3* head, int first_pair, int side, const float (&values)[8],
                                 float factor) {
    u32 words[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* four = values + 4 * i;
      words[i] =
          pack_e4m3_quad(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
    }
    if constexpr (TURNED % 8 == 0) {
      *reinterpret_cast<uint2*>(head + dimension(first_pair, side)) =
          make_uint2(words[0], words[1]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        head[dimension(first_pair + i, side)].bits = words[i / 4] >> i % 4 * 8;
    }
  }
};

template <typename T, int HEAD_SIZE, int TURNED, typename Cache = PagedCache<T>>
__global__ void rotate_and_append(T* qkv, int heads, Cache cache, TokenBatch batch,
                                  const float* frequencies, float rotary_scale, float query_growth,
                                  int growth_period, const T* query_norm, const T* key_norm,
                                  float eps, float norm_offset) {
  using Head = Pairs<HEAD_SIZE, TURNED>;
  constexpr int HALF = HEAD_SIZE / 2, BUSY_LANES = HALF / 8;
  constexpr int LANES = BUSY_LANES <= 4 ? 4 : BUSY_LANES <= 8 ? 8 : 16;
  __shared__ float cosines[HALF], sines[HALF];
  start_next_kernel();

  const int token = blockIdx.x, position = batch.positions[token], page = batch.own_page(token);
  const int kv_heads = cache.kv_heads;
  for (int i = threadIdx.x; i < HALF; i += blockDim.x) {
    float sine = 0.0f, cosine = 1.0f;
    if (frequencies && i < TURNED) {
      sincosf(position * frequencies[i], &sine, &cosine);
      sine *= rotary_scale, cosine *= rotary_scale;
    }
    sines[i] = sine, cosines[i] = cosine;
    if (query_norm) prefetch(query_norm + 2 * i), prefetch(key_norm + 2 * i);
  }
  const float query_scale =
      query_growth == 0.0f ? 1.0f : 1.0f + query_growth * log1pf(position / growth_period);
  __syncthreads();
  wait_for_inputs();

  const int all_heads = heads + 2 * kv_heads, first_pair = threadIdx.x % LANES * 8;
  for (int first_head = 0; first_head < all_heads; first_head += blockDim.x / LANES) {
    const int head = first_head + threadIdx.x / LANES;
    const bool busy = head < all_heads && first_pair < HALF;
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;
    T* place = qkv + (i64(token) * all_heads + head) * HEAD_SIZE;
    float low[8] = {}, high[8] = {}, squares = 0.0f;
    if (busy) {
      Head::load(place, first_pair, 0, low);
      Head::load(place, first_pair, 1, high);
    }
    if (query_norm) {
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += low[i] * low[i] + high[i] * high[i];
      squares = warp_sum<LANES>(squares);
    }
    if (!busy) continue;

    if (!is_value) {
      const T* norm = is_query ? query_norm : key_norm;
      const float scale =
          (norm ? rsqrtf(squares / HEAD_SIZE + eps) : 1.0f) * (is_query ? query_scale : 1.0f);
      auto gain = [&](int pair, int side) {
        return norm ? scale * (norm_offset + to_float(norm[Head::dimension(pair, side)])) : scale;
      };
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int pair = first_pair + i;
        const float a = low[i] * gain(pair, 0), b = high[i] * gain(pair, 1);
        low[i] = a * cosines[pair] - b * sines[pair];
        high[i] = b * cosines[pair] + a * sines[pair];
      }
    }
    if (!is_query) {
      if (!cache.holds(page)) continue;
      auto* slot = cache.block(page, is_value, head - heads - is_value * kv_heads, HEAD_SIZE) +
                   position % PAGE_SIZE * HEAD_SIZE;
      if constexpr (is_fp8<Cache>) {
        const float factor = __frcp_rn(is_value ? cache.value_scale : cache.key_scale);
        Head::store_codes(slot, first_pair, 0, low, factor);
        Head::store_codes(slot, first_pair, 1, high, factor);
        continue;
      } else {
        place = slot;
      }
    }
    Head::store(place, first_pair, 0, low);
    Head::store(place, first_pair, 1, high);
  }
}

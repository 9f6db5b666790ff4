// A latent cache, whose one head has keys alone: the latent, and then the rotary key. The latent is
// the value too.
//
//   cache [pages, PAGE_SIZE, KEY_SIZE]
#pragma once
#include "../attention/fp8_cache.cuh"

// [tokens, heads, values] with any strides for the first two.
template <typename T>
struct HeadRows {
  T* data;
  i64 token_stride, head_stride;

  DEVICE T* at(int token, int head) const {
    return data + token * token_stride + head * head_stride;
  }
};

template <typename Cache>
DEVICE auto* latent_row(const Cache& cache, int page, int row, int key_size) {
  return cache.data + (i64(page) * PAGE_SIZE + row) * key_size;
}

// What a cached value must be multiplied by.
template <typename Cache>
DEVICE float latent_scale(const Cache& cache) {
  if constexpr (is_fp8<Cache>) {
    return cache.key_scale;
  } else {
    return 1.0f;
  }
}

// Eight values without their scale, or zeros.
template <typename T, typename Stored>
DEVICE Vector<T> load_cached(const Stored* source, bool exists) {
  if constexpr (same_type<Stored, e4m3>) {
    return widen_e4m3<T>(exists ? *reinterpret_cast<const uint2*>(source) : uint2{});
  } else {
    return exists ? Vector<T>::load(source) : Vector<T>{};
  }
}

// 128 threads copy a page to `first_row` of `tile` on. Rows past `valid_rows`, a page outside the
// pool and the rest of the last slab become zeros.
template <typename T, int KEY_SIZE, typename Tile, typename Cache>
DEVICE void copy_latent_page(Tile tile, int first_row, const Cache& cache, int page,
                             int valid_rows) {
  constexpr int SLABS = ceil_div(KEY_SIZE, 64);
  const int row = threadIdx.x / 8 % PAGE_SIZE, first_chunk = threadIdx.x % 8;
  const bool exists = cache.holds(page) && row < valid_rows;
  const auto* source = latent_row(cache, exists ? page : 0, row, KEY_SIZE) + 8 * first_chunk;
  const u32 target = tile.at(first_row + row, first_chunk);
  [[maybe_unused]] uint4 wide[SLABS];
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    const bool inside = exists && 64 * slab + 8 * first_chunk < KEY_SIZE;
    if constexpr (is_fp8<Cache>) {
      wide[slab] = load_cached<T>(source + 64 * slab, inside).bits;
    } else {
      copy_async(target + slab * Tile::SLAB_BYTES, source + 64 * slab, inside);
    }
  }
  if constexpr (is_fp8<Cache>) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      store_shared(target + slab * Tile::SLAB_BYTES, wide[slab]);
    }
    asm volatile("" ::: "memory");
  }
}

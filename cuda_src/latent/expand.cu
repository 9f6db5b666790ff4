// The copies before and after the product that expands cached latents into every head's keys and
// values. Bound by memory bandwidth.
#include "latent.cuh"

//   latents [pages PAGE_SIZE, latent]    rotary_keys [pages PAGE_SIZE, rotary]    grid pages
template <typename T, typename Cache = PagedCache<T>>
__global__ void gather_latents(T* latents, T* rotary_keys, Cache cache, const int* pages,
                               int latent, int rotary) {
  wait_for_inputs();
  const int page = pages[blockIdx.x], key_size = latent + rotary;
  for (int i = 8 * threadIdx.x; i < PAGE_SIZE * key_size; i += 8 * blockDim.x) {
    float values[8];
    load_cached<T>(latent_row(cache, page, 0, key_size) + i, cache.holds(page)).unpack(values);
#pragma unroll
    for (float& value : values) value *= latent_scale(cache);
    const int row = blockIdx.x * PAGE_SIZE + i / key_size, column = i % key_size;
    Vector<T>::pack(values).store(column < latent ? latents + row * latent + column
                                                  : rotary_keys + row * rotary + column - latent);
  }
}

// Sizes count 16 bytes. The values take the first columns of their rows of `cache`.
//
//   expanded [pages PAGE_SIZE, heads, plain + value]
//   cache [pages, 2, heads, PAGE_SIZE, plain + rotary]    grid (pages, heads)
extern "C" __global__ void page_heads(uint4* cache, const uint4* expanded, const uint4* rotary_keys,
                                      int plain, int rotary, int value) {
  wait_for_inputs();
  const i64 page = blockIdx.x, heads = gridDim.y;
  const int head = blockIdx.y, key = plain + rotary;
#pragma unroll 5
  for (int i = threadIdx.x; i < PAGE_SIZE * (key + value); i += blockDim.x) {
    const int slot = i / (key + value), column = i % (key + value), is_value = column >= key;
    const i64 row = page * PAGE_SIZE + slot;
    const uint4* own = expanded + (row * heads + head) * (plain + value);
    const uint4* source = column < plain ? own + column
                          : is_value     ? own + column - rotary
                                         : rotary_keys + row * rotary + column - plain;
    const i64 block = (page * 2 + is_value) * heads + head;
    cache[(block * PAGE_SIZE + slot) * key + column - is_value * key] = *source;
  }
}

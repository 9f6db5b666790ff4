// How the work of attention is shared out among blocks, whatever the mix of lengths.
//
// plan_attention.cu cuts a batch into items. An item is a few neighbouring tokens of one sequence,
// and the pages that they see, or a part of those pages if they are many. A task is an item for a
// tile of the query heads that share a KV head. Its queries are the rows of one matrix, token by
// token, so each key is read once. Blocks claim tasks, longest first, until none is left.
#pragma once
#include "../paged_cache.cuh"

struct alignas(16) Item {
  int token, tokens, row, position;  // the position is the first token's
  int first_page, end_page;          // as VisiblePages numbers them
  int part, parts;
};

struct Counts {
  int items;
  int split_items;  // these come first, each with its parts side by side
  int claimed;      // zero between layers
  int teams;        // of warps in each block, which take tasks as if they were blocks
};

struct Plan {
  Counts* counts;
  Item* items;
  i64 tokens, heads, group;  // a group is the query heads of one KV head
  i64 tile_tokens, tile_heads, head_tiles;

  DEVICE int tasks() const { return counts->items * int(head_tiles); }
  DEVICE int split_tasks() const { return counts->split_items * int(head_tiles); }

  // Block b starts with task b. One of its threads then claims each further one.
  DEVICE int claim(int tasks, int teams = 1) const {
    const int started = teams * gridDim.x;
    return tasks <= started ? tasks : started + atomicAdd(&counts->claimed, 1);
  }
};

struct Task : Item {
  int index, kv_head, first_head, heads, tile_heads;

  Task() = default;
  DEVICE Task(const Plan& plan, int index)
      : Item(plan.items[index / int(plan.head_tiles)]), index(index), tile_heads(plan.tile_heads) {
    const int group = plan.group, tiles_a_group = ceil_div(group, tile_heads);
    const int tile = index % int(plan.head_tiles);
    kv_head = tile / tiles_a_group;
    first_head = kv_head * group + tile % tiles_a_group * tile_heads;
    heads = min(tile_heads, (kv_head + 1) * group - first_head);
  }

  DEVICE int last_position() const { return position + tokens - 1; }

  // Of the rows of its matrix.
  DEVICE bool has(int query) const {
    return query < tokens * tile_heads && query % tile_heads < heads;
  }
  DEVICE int token_of(int query) const { return token + query / tile_heads; }
  DEVICE int head_of(int query) const { return first_head + query % tile_heads; }
  DEVICE int position_of(int query) const { return position + query / tile_heads; }

  DEVICE VisiblePages pages(const TokenBatch& batch, const Window& window) const {
    VisiblePages visible(batch, window, row, position, last_position());
    visible.count = end_page;
    return visible;
  }
};

// Results are [groups, tokens, heads_per_group, ...]. Helix sends one group to each rank.
// A split task leaves its part, [split tasks, queries, ...], for merge_parts.cu.
template <typename T>
struct AttentionOutput {
  T* values;
  float2* stats;  // optional
  i64 heads_per_group;
  float* part_values;
  float2* part_stats;
  const T* sink_logits;  // optional, [heads]

  // One more logit of a query's softmax, which has no value. Only the first part counts it.
  DEVICE float sink_logit(const Task& task, int query) const {
    const bool counts = sink_logits && task.part == 0 && task.row >= 0 && task.has(query);
    return counts ? to_float(sink_logits[task.head_of(query)]) : minus_infinity();
  }

  DEVICE i64 index(const Plan& plan, const Task& task, int query) const {
    const int group_size = heads_per_group, head = task.head_of(query);
    return (head / group_size * plan.tokens + task.token_of(query)) * group_size +
           head % group_size;
  }

  static DEVICE int part_index(const Plan& plan, int task, int query) {
    return task * int(plan.tile_tokens * plan.tile_heads) + query;
  }

  // Calls write(values, stats) with the place of a query's result, in T or in float32.
  template <typename Write>
  DEVICE void place(const Plan& plan, const Task& task, int query, int head_size,
                    Write write) const {
    if (task.parts > 1) {
      const int at = part_index(plan, task.index, query);
      write(part_values + at * head_size, part_stats + at);
    } else {
      const i64 at = index(plan, task, query);
      write(values + at * head_size, stats ? stats + at : nullptr);
    }
  }
};

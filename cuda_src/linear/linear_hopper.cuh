// out = scale act(x W^T + bias + delta) + residual, for the batches of a busy decode step.
//
//   W (values of a row, out_features, halves, slabs), where a gated layer has two halves an expert
//   x (64, tokens, 1, slabs), in boxes of (64, TOKENS, 1, DEPTH)
//   grid (SPLITS ceil(tokens / TOKENS), ceil(rows of W / ROWS))
//
// One warp has the copy engine fill a ring with W and x, DEPTH slabs a stage, and starts on W
// before the kernel ahead has ended. Each group of four warps multiplies 64 rows of W. Tall tiles
// read x less often, but may be too few for the GPU. The SPLITS blocks of a cluster then take a
// part of the slabs each, and add their sums in a fixed order through shared memory.
#pragma once
#include "../pipeline.cuh"
#include "../warpgroup.cuh"
#include "epilogue.cuh"

DEVICE void synchronize_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Waits until no other block can still be reading this one's memory, but not for its own stores.
DEVICE void leave_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// Adds four floats that lie at `address` in the shared memory of one of the cluster's blocks.
DEVICE void add_from_block(float* sums, u32 address, int block) {
  float4 part;
  asm volatile(
      "{ .reg .u32 there; mapa.shared::cluster.u32 there, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
      : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w)
      : "r"(address), "r"(block));
  sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
}

// The largest tiles need the registers of a whole further group, of which only one warp stays.
template <int TOKENS, int ROWS>
constexpr int BLOCK_THREADS = ceil_div(ROWS, 64) * WARP_GROUP + (TOKENS > 128 ? WARP_GROUP : WARP);

// `Weights` has STAGE_BYTES, PARTS and these methods, of which the groups call all but the first:
//   fetch(target, barrier, first_column, turn)    asks for a stage
//   start(first_column, turn)                     may read W, but not x
//   multiply(sums, stage, inputs, turn, part)     queues the products of a part of a stage
//   finish(sums)
template <typename T, int TOKENS, int ROWS, int SPLITS, int DEPTH, int STAGES, typename Weights>
DEVICE void multiply_tile(const Epilogue<T>& rest, float scale, const ExpertTile& tile, int slabs,
                          const TensorMap& input_map, Weights weights) {
  constexpr int GROUPS = ceil_div(ROWS, 64), THREADS = GROUPS * WARP_GROUP;
  static_assert(TOKENS <= 128 || GROUPS == 2);
  struct Stage {
    char weights[Weights::STAGE_BYTES];
    alignas(1024) char inputs[DEPTH][TOKENS][128];
  };
  struct Shared {
    union {
      Stage stages[STAGES];
      float sums[TOKENS][64 * GROUPS + 4];
    };
    Pipeline<STAGES> ring;
  };
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<Shared*>(bytes);
  if (threadIdx.x == 0) shared.ring.initialize(4 * GROUPS);
  if (threadIdx.x == THREADS) prefetch_map(weights.map), prefetch_map(input_map);
  __syncthreads();

  const int split = blockIdx.x % SPLITS, all_turns = ceil_div(slabs, DEPTH);
  const int first_turn = all_turns * split / SPLITS;
  const int turns = all_turns * (split + 1) / SPLITS - first_turn;
  const int columns = rest.gated ? ROWS / 2 : ROWS, first_column = blockIdx.y * columns;
  const int first_token = blockIdx.x / SPLITS * TOKENS,
            own_tokens = min(TOKENS, tile.tokens - first_token);
  if (warp_group_id() == GROUPS) {
    if constexpr (TOKENS > 128) give_up_registers<40>();
    if (warp_id() > 4 * GROUPS) return;
    auto fetch_weights = [&](int turn) {
      const u32 barrier =
          shared.ring.begin_filling(turn, Weights::STAGE_BYTES + sizeof(Stage::inputs));
      const u32 target = shared_address(shared.stages[turn % STAGES].weights);
      if (lane_id() == 0) weights.fetch(target, barrier, first_column, first_turn + turn);
    };
    for (int turn = 0; turn < min(STAGES, turns); ++turn) fetch_weights(turn);
    wait_for_inputs();
    for (int turn = 0; turn < turns; ++turn) {
      if (turn >= STAGES) fetch_weights(turn);
      if (lane_id() > 0) continue;
      copy_box(shared_address(shared.stages[turn % STAGES].inputs), input_map,
               shared.ring.barrier(turn), 0, tile.first_input + first_token, 0,
               DEPTH * (first_turn + turn));
    }
    synchronize_cluster();
    if constexpr (SPLITS > 1) leave_cluster();
    return;
  }

  if constexpr (TOKENS > 128) take_registers<232>();

  // The blocks of a cluster finish the tokens in turn, eight columns a thread at a time. A thread
  // with few such shares asks for their residual early.
  constexpr int SHARES = ceil_div(ceil_div(TOKENS, SPLITS) * ROWS / 8, THREADS);
  constexpr bool READS_EARLY = SHARES <= 4;
  auto for_each_share = [&](auto visit) {
#pragma unroll(READS_EARLY ? SHARES : 2)
    for (int share = 0; share < SHARES; ++share) {
      const int i = share * THREADS + threadIdx.x;
      const int vectors = rest.gated ? ROWS / 16 : ROWS / 8;
      const int token = i / vectors * SPLITS + split, column = i % vectors * 8;
      if (token < own_tokens && first_column + column < rest.out_features)
        visit(share, token, column);
    }
  };
  auto residual_of = [&](int token, int column) {
    return rest.read_residual(first_token + token, first_column + column);
  };
  weights.start(first_column, first_turn);
  wait_for_inputs();
  Vector<T> residuals[READS_EARLY ? SHARES : 1] = {};
  if constexpr (READS_EARLY) {
    for_each_share(
        [&](int share, int token, int column) { residuals[share] = residual_of(token, column); });
  }

  float sums[TOKENS / 8][4] = {};
  pin_registers(sums);
  for (int turn = 0; turn < turns; ++turn) {
    const Stage& stage = shared.stages[turn % STAGES];
    const u64 inputs = matrix_descriptor(shared_address(stage.inputs));
    shared.ring.wait_until_full(turn);
#pragma unroll
    for (int part = 0; part < Weights::PARTS; ++part) {
      constexpr int PENDING = Weights::PARTS - 1;
      weights.multiply(sums, stage.weights, inputs, first_turn + turn, part);
      commit_products();
      wait_products<PENDING>(sums);
      if (part == 0 && turn >= PENDING) shared.ring.release(turn - PENDING);
    }
  }
  wait_products<0>(sums);
  weights.finish(sums);
  named_barrier_wait(1, THREADS);  // every group is done with the ring
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) {
    const int token = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
    shared.sums[token][16 * warp_id() + lane_id() / 4 + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  }
  synchronize_cluster();

  for_each_share([&](int share, int token, int column) {
    const Vector<T> residual = READS_EARLY ? residuals[share] : residual_of(token, column);
    rest.finish(first_token + token, first_column + column, scale, residual,
                [&](float (&values)[8], int is_up) {
                  const u32 address = shared_address(&shared.sums[token][is_up * columns + column]);
#pragma unroll
                  for (int i = 0; i < 8; ++i) values[i] = 0.0f;
#pragma unroll
                  for (int block = 0; block < SPLITS; ++block) {
                    add_from_block(values, address, block);
                    add_from_block(values + 4, address + 16, block);
                  }
                });
  });
  if constexpr (SPLITS > 1) leave_cluster();
}

// The place of 16 columns within a stage of slabs with ROWS rows, to be added to its descriptor.
template <int ROWS>
DEVICE constexpr int step_offset(int step) {
  return step / 4 * ROWS * 8 + step % 4 * 2;
}

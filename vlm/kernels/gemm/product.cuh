// A matrix product on Hopper, whose results are finished on their way to memory.
//
// Each block stays on its multiprocessor and takes tile after tile. Its warps have three jobs, which overlap: one
// loads operands, eight multiply them, and three finish the previous tile. Two blocks with tiles one above the other
// form a cluster, and each loads half of their common b for both.
//
// The sum may go on over a second pair of operands, which are bf16 and only as wide as an adapter's rank.
//
// The file that includes this one defines `Tensors` before, and `is_skipped` and `finish` after. launch.py defines
// FLOAT8, A_TYPE, B_TYPE, B_TRANSPOSED; PRODUCTS, which is 2 if a tile is shared by two b's; and RANK_SLICES, the
// slices of 16 that the second pair fills in a box.

#include "hopper.cuh"

constexpr int BOX = 64, BOX_BYTES = BOX * 128, DEPTH = FLOAT8 ? 128 : 64;  // operands come in boxes of 128-byte rows
constexpr int ROWS = 2 * BOX, COLUMNS = 4 * BOX / PRODUCTS;                // of a tile
constexpr int STAGES = 3, STAGE_BYTES = 6 * BOX_BYTES;                     // two boxes of a, and four of b
constexpr int TRAY_ROW_BYTES = 512 + 16;                                   // the padding spreads rows over the banks
constexpr int MULTIPLIERS = 256, FINISHERS = 96;                           // threads
constexpr int BAND = 8;  // clusters' rows of tiles that are worked on together, so that their part of a stays in cache

struct Operands {
  TensorMap a, b[2];
};

struct Problem {
  Operands main, low_rank;
  int m, n, k, rank;
  Tensors tensors;
};

// A ring of stages for the operands, and a tray on which a tile's products wait in bf16 to be finished.
struct Shared {
  Address base;

  Address stage(int step) const { return base + step % STAGES * STAGE_BYTES; }
  Address tray(int row, int column) const { return base + STAGES * STAGE_BYTES + row * TRAY_ROW_BYTES + 2 * column; }
  Barrier barrier(int index) const { return {tray(ROWS, 0) + 8 * index}; }
  Barrier loaded(int step) const { return barrier(step % STAGES); }
  Barrier used(int step) const { return barrier(STAGES + step % STAGES); }
  Barrier tray_filled() const { return barrier(2 * STAGES); }
  Barrier tray_emptied() const { return barrier(2 * STAGES + 1); }
};

// This block's tiles, by `number`. The lower one of a cluster's may have no rows.
struct Tile {
  const Problem& problem;
  int number = 0, row, column;

  int rows() const { return min(ROWS, problem.m - row); }
  bool locate() {
    const int down = (problem.m + 2 * ROWS - 1) / (2 * ROWS), across = (problem.n + COLUMNS - 1) / COLUMNS;
    const int index = blockIdx.x / 2 + number * (gridDim.x / 2);
    if (index >= down * across) return false;
    const int band = index / (BAND * across), within = index % (BAND * across), height = min(BAND, down - band * BAND);
    row = ((band * BAND + within % height) * 2 + blockIdx.x % 2) * ROWS;
    column = (band % 2 ? across - 1 - within / height : within / height) * COLUMNS;  // there and back again
    return true;
  }
};

bool is_skipped(const Tensors& tensors);
void finish(const Problem& problem, Shared shared, int thread);

// Rows whose reads a finisher has under way at once, since so few warps cannot hide the wait. A batch that reaches past
// the tile does the last row again, which is cheaper than a branch.
constexpr int BATCH = FLOAT8 && PRODUCTS == 1 ? 9 : 11;  // as many as the registers hold

void load_stage(const Operands& operands, bool transposed, const Tile& tile, int k, Shared shared, int step) {
  const int half = blockIdx.x % 2;
  const TensorMap& b = operands.b[half % PRODUCTS];
  shared.used(step).wait_for(step / STAGES - 1);
  const Barrier loaded = shared.loaded(step);
  loaded.arrive_and_expect(STAGE_BYTES);
  for (int box = 0; box < 2; box++) {
    const int n = tile.column + (2 * half + box) * BOX % COLUMNS;
    const Address to = shared.stage(step) + box * BOX_BYTES;
    load_box(to, operands.a, tile.row + box * BOX, k, loaded);
    load_box_for_both(to + 2 * (1 + half) * BOX_BYTES, b, transposed ? k : n, transposed ? n : k, loaded);
  }
}

void load(const Problem& problem, Shared shared) {
  int step = 0;
  for (Tile tile{problem}; tile.locate(); tile.number++) {
    for (int k = 0; k < problem.k; k += DEPTH) load_stage(problem.main, B_TRANSPOSED, tile, k, shared, step++);
    for (int k = 0; RANK_SLICES && k < problem.rank; k += BOX)
      load_stage(problem.low_rank, false, tile, k, shared, step++);
  }
  // The block must outlive its partner's last signals.
  for (int last = step; last < step + STAGES; last++) shared.used(last).wait_for(last / STAGES - 1);
}

template <bool IN_FLOAT8, bool TRANSPOSED, int SLICES>
void multiply_stage(float (&sums)[128], bool add, Shared shared, int step, int warp, int lane) {
  const auto a = describe(shared.stage(step) + warp / 4 * BOX_BYTES, BOX_BYTES);
  const auto b = describe(shared.stage(step) + 2 * BOX_BYTES, BOX_BYTES);
  shared.loaded(step).wait_for(step / STAGES);
  begin_products();
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++)  // 32 bytes further along the rows, or 16 rows further down
    start_product<IN_FLOAT8, TRANSPOSED>(sums, a + 2 * slice, b + (TRANSPOSED ? 128 : 2) * slice, add || slice > 0);
  await_products(sums);
  if (lane < 2) shared.used(step).arrive_in(lane);
}

// Each warp has sixteen of the tile's rows.
void multiply(const Problem& problem, Shared shared, int warp, int lane) {
  float sums[128];
  int step = 0;
  for (Tile tile{problem}; tile.locate(); tile.number++) {
    for (int k = 0; k < problem.k; k += DEPTH)
      multiply_stage<FLOAT8, B_TRANSPOSED, 4>(sums, k > 0, shared, step++, warp, lane);
    for (int k = 0; RANK_SLICES && k < problem.rank; k += BOX)
      multiply_stage<false, false, RANK_SLICES>(sums, true, shared, step++, warp, lane);
    shared.tray_emptied().wait_for(tile.number - 1);
#pragma unroll
    for (int square = 0; square < 16; square++)
      store_square(shared.tray(16 * warp + lane % 16, 16 * square + lane / 16 * 8), sums + 8 * square);
    shared.tray_filled().arrive();
  }
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(MULTIPLIERS + FINISHERS + 32, 1)
    product(const __grid_constant__ Problem problem) {
  if (is_skipped(problem.tensors)) return;
  extern __shared__ char memory[];
  const Shared shared{((Address)__cvta_generic_to_shared(memory) + 1023) / 1024 * 1024};  // as swizzling needs
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that a warp's threads agree on it
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) {
      shared.loaded(stage).init(1);
      shared.used(stage).init(2 * MULTIPLIERS / 32);  // the warps of both blocks
    }
    shared.tray_filled().init(MULTIPLIERS);
    shared.tray_emptied().init(FINISHERS);
  }
  sync_cluster();
  if (warp < MULTIPLIERS / 32) multiply(problem, shared, warp, threadIdx.x % 32);
  else if (warp < (MULTIPLIERS + FINISHERS) / 32) finish(problem, shared, threadIdx.x - MULTIPLIERS);
  else if (threadIdx.x % 32 == 0) load(problem, shared);
}

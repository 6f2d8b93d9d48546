// Finishes products element by element, as reference.py does. The build names the EPILOGUE, its READS and its WRITES.

struct Tensors {
  const float* scales;  // float8 only: one for each product
  unsigned* largest;    // float8 only: the bits of each result's largest magnitude, as a float
  const short* reads[2];
  short* writes[3];
};

#include "product.cuh"

float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

void keep(const float* in, float* out) { out[0] = in[0]; }

void add(const float* in, float* out) { out[0] = in[0] + in[1]; }

// (1 + tanh u) / 2 is sigmoid(2u).
void gelu_tanh(const float* in, float* out) {
  out[0] = in[0] * sigmoid(in[0] * (1.5957691f + 0.07135482f * in[0] * in[0]));
}

void quick_gelu(const float* in, float* out) { out[0] = in[0] * sigmoid(1.702f * in[0]); }

void swiglu(const float* in, float* out) {
  const float gate = in[0], up = in[1];
  out[0] = gate * sigmoid(gate) * up, out[1] = gate, out[2] = up;
}

void swiglu_gradient(const float* in, float* out) {
  const float grad = in[0], gate = in[1], up = in[2], opening = sigmoid(gate), silu = gate * opening;
  out[0] = grad * up * (opening + silu * (1 - opening)), out[1] = grad * silu;
}

// Eight neighbouring elements go through the epilogue.
void apply(const Chunk (&in)[PRODUCTS + READS], const float (&scales)[PRODUCTS], Chunk (&out)[WRITES]) {
  float results[8][WRITES];
#pragma unroll
  for (int element = 0; element < 8; element++) {
    float values[PRODUCTS + READS];
    for (int i = 0; i < PRODUCTS + READS; i++) values[i] = in[i][element] * (i < PRODUCTS ? scales[i] : 1);
    EPILOGUE(values, results[element]);
  }
  for (int i = 0; i < WRITES; i++)
    for (int pair = 0; pair < 4; pair++) out[i].pairs[pair] = to_pair(results[2 * pair][i], results[2 * pair + 1][i]);
}

bool is_skipped(const Tensors&) { return false; }

void finish(const Problem& problem, Shared shared, int thread) {
  constexpr int ACROSS = COLUMNS / 8, DOWN = FINISHERS / ACROSS;
  const Tensors& tensors = problem.tensors;
  const int offset = thread % ACROSS * 8;
  float scales[PRODUCTS];
  for (int i = 0; i < PRODUCTS; i++) scales[i] = FLOAT8 ? tensors.scales[i] : 1;
  Pair largest[WRITES] = {};

  for (Tile tile{problem}; tile.locate(); tile.number++) {
    const int rows = tile.column + offset < problem.n ? tile.rows() : 0;
    const auto place = [&](int row) { return (long long)(tile.row + row) * problem.n + tile.column + offset; };
    shared.tray_filled().wait_for(tile.number);
#pragma unroll 1
    for (int first = thread / ACROSS; first < rows; first += BATCH * DOWN) {
      const auto row = [&](int turn) { return min(first + turn * DOWN, rows - 1); };
      Chunk in[BATCH][PRODUCTS + READS], out[WRITES];
#pragma unroll
      for (int turn = 0; turn < BATCH; turn++)
        for (int i = 0; i < READS; i++) in[turn][PRODUCTS + i].load(tensors.reads[i] + place(row(turn)));
#pragma unroll
      for (int turn = 0; turn < BATCH; turn++) {
        for (int i = 0; i < PRODUCTS; i++) in[turn][i].load(shared.tray(row(turn), i * COLUMNS + offset));
        apply(in[turn], scales, out);
        for (int i = 0; i < WRITES; i++) {
          out[i].store(tensors.writes[i] + place(row(turn)));
          for (int pair = 0; FLOAT8 && pair < 4; pair++) largest[i] = larger(largest[i], out[i].pairs[pair]);
        }
      }
    }
    shared.tray_emptied().arrive();
  }

  for (int i = 0; FLOAT8 && i < WRITES; i++) {
    const unsigned bits = __reduce_max_sync(~0u, larger(largest[i], largest[i] << 16) & 0x7FFF0000);
    if (thread % 32 == 0) atomicMax(tensors.largest + i, bits);  // magnitudes are in the order of their bits
  }
}

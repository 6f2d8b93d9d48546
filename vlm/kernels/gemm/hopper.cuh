// The instructions of Hopper that C++ has no words for.

using Address = unsigned;  // in shared memory
struct alignas(64) TensorMap { char opaque[128]; };

// A barrier in shared memory. A phase ends when all parties have arrived and all expected bytes have landed.
struct Barrier {
  Address at;

  void init(int parties) const { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(parties)); }
  void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at) : "memory"); }
  void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }
  void arrive_in(int block_of_cluster) const {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
        ::"r"(at), "r"(block_of_cluster) : "memory");
  }
  // Only a phase's parity counts, so phase -1 has ended from the start.
  void wait_for(int phase) const {
    asm volatile("{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra AGAIN; }"
                 ::"r"(at), "r"(phase & 1) : "memory");
  }
};

void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Starts copying the box at (row, column) of a matrix, and keeps it in cache. Outside the matrix, it reads zeros.
void load_box(Address to, const TensorMap& map, int row, int column, Barrier landed) {
  constexpr unsigned long long EVICT_LAST = 0x14F0000000000000;
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(landed.at), "l"(EVICT_LAST) : "memory");
}

// Copies a box to this address and barrier in both blocks of the cluster.
void load_box_for_both(Address to, const TensorMap& map, int row, int column, Barrier landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(landed.at), "h"((short)0b11) : "memory");
}

// Describes boxes of swizzled 128-byte rows to the tensor cores. Adding 1 moves the description on by 16 bytes.
unsigned long long describe(Address at, unsigned box_bytes) {
  constexpr unsigned long long EIGHT_ROWS = 1024, SWIZZLED = 1;
  return (at & 0x3FFFF) / 16 | box_bytes / 16 << 16 | EIGHT_ROWS / 16 << 32 | SWIZZLED << 62;
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80), SIXTEEN(96), SIXTEEN(112)
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
                  "%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define SUM_NAMES "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
                  "%120, %121, %122, %123, %124, %125, %126, %127}"
#define WGMMA(shape_and_types, last) \
  "{ .reg .pred add; setp.ne.b32 add, %130, 0; wgmma.mma_async.sync.aligned." shape_and_types " " SUM_NAMES \
  ", %128, %129, add, 1, 1" last "; }"

// Four warps start on sums (64, 256) = a (64, 32 bytes) times b (256, 32 bytes), plus the old sums if they `add`.
template <bool IN_FLOAT8, bool TRANSPOSED>
void start_product(float (&sums)[128], unsigned long long a, unsigned long long b, bool add) {
  if constexpr (IN_FLOAT8)
    asm volatile(WGMMA("m64n256k32.f32." A_TYPE "." B_TYPE, "") : SUMS : "l"(a), "l"(b), "r"((int)add));
  else
    asm volatile(WGMMA("m64n256k16.f32.bf16.bf16", ", 0, %131")
                 : SUMS : "l"(a), "l"(b), "r"((int)add), "n"((int)TRANSPOSED));
}

void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
void await_products(float (&sums)[128]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : SUMS :: "memory");
}

// Two bf16 values.
using Pair = unsigned;

Pair to_pair(float low, float high) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The larger magnitudes, or NaN. The signs mean nothing.
Pair larger(Pair a, Pair b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// A warp stores 16 x 16 of its sums as bf16. Lane l gives the address of row l % 16, from column l / 16 * 8 on.
void store_square(Address to, const float* sums) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(to_pair(sums[0], sums[1])), "r"(to_pair(sums[2], sums[3])),
                 "r"(to_pair(sums[4], sums[5])), "r"(to_pair(sums[6], sums[7])) : "memory");
}

// Eight bf16 values. In global memory they are used once, so they are marked as the first to leave the cache.
struct Chunk {
  Pair pairs[4];

  float operator[](int i) const { return __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16); }
  void load(Address from) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(from));
  }
  void load(const void* from) {
    asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "l"(from));
  }
  void store(void* to, bool wanted = true) const {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"((int)wanted));
  }
};

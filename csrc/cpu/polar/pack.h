// Operands of the int16 products.
//
// A *line* is a row or a column of a float32 matrix, and a product's entry is the dot product of
// two lines. Each line is rounded to int16 with a scale of its own, which keeps about 11 bits, runs
// at twice float32's rate, and makes every sum exact.
#pragma once

#include "cpu/polar/blocks.h"

namespace rg::RG_ISA {

// Lines are cut into chunks no longer than this, each with its own scale. That bounds both the
// rounding error and the cache that a product needs.
constexpr int64_t kMaxDepth = 512;

// Winograd's inner product (1968) trades half the multiplications for additions, exactly. It pays
// on AMD's cores, where two of the four vector pipes cannot multiply.
#ifdef __AVX512VNNI__
constexpr bool kMayUseWinograd = true;
inline bool uses_winograd() { return __builtin_cpu_is("amd"); }
#else
constexpr bool kMayUseWinograd = false;
inline bool uses_winograd() { return false; }
#endif

// Entries are paired within spans of two blocks, each with the one a block further on, so that rows
// can be rounded before they are transposed. A last, lone block pairs neighbours.
constexpr int64_t kSpan = 2 * kLanes;

constexpr int64_t pairs_in(int64_t depth) {
  const int64_t rest = depth % kSpan;
  return depth / kSpan * kLanes + (rest > kLanes ? kLanes : ceil_div(rest, 2));
}

// One chunk of kLanes lines. Lane i of pairs[k] holds pair k of line i.
struct Panel {
  float* unit;     // what an integer step is worth in each line
  uint32_t* bias;  // what Winograd's form adds to each line's dot products
  uint32_t* pairs;
};

struct Packed {
  uint32_t* memory;
  int64_t lines, depth;  // of the whole operand; lines are padded to whole panels

  static int64_t chunks_of(int64_t depth) { return ceil_div(depth, kMaxDepth); }
  int64_t chunks() const { return chunks_of(depth); }
  int64_t panels() const { return ceil_div(lines, kLanes); }
  // All chunks but the last have this length.
  int64_t chunk_depth() const { return round_up(ceil_div(depth, chunks()), kSpan); }
  int64_t depth_of(int64_t chunk) const {
    return std::min(chunk_depth(), depth - chunk * chunk_depth());
  }
  int64_t panel_words() const { return (2 + chunk_depth() / 2) * kLanes; }
  int64_t words() const { return chunks() * panels() * panel_words(); }
  uint32_t* chunk_start(int64_t chunk) const { return memory + chunk * panels() * panel_words(); }
};

RG_INLINE Panel panel_at(uint32_t* start) {
  return {reinterpret_cast<float*>(start), start + kLanes, start + 2 * kLanes};
}

enum class Along { kRows, kColumns };

// Fills `packed` from `source`, whose padding is zero.
void pack(Team& team, Blocks source, Along lines, const Packed& packed);

}  // namespace rg::RG_ISA

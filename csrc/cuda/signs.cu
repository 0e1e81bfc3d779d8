// The EF21 update, signs at one bit an entry, and their tallies.
#include "cuda/sweep.cuh"

namespace rg::gpu {
namespace {

struct Pair {
  Strided estimator, target;
  double* scratch;

  RG_INLINE Shape shape() const { return {target.rows, target.cols}; }
  DType dtype() const { return estimator.array.dtype; }
};

// Posts the sum of |Y - E|.
template <class T>
struct SumErrors : Sweep {
  RG_DEVICE void operator()(const Pair& pair, Block block) const {
    double sum = 0;
    sweep(pair.shape(), block, [&](Span span) {
      sum += sum_of_magnitudes(load<T>(pair.target, span) - load<T>(pair.estimator, span));
    });
    post(pair.scratch, block, sum);
  }
};

template <class T>
struct Estimate : Sweep {
  RG_DEVICE void operator()(const Pair& pair, Block block) const {
    const T mean_error = T(total(pair.scratch, block.count) / pair.shape().size());
    sweep(pair.shape(), block, [&](Span span) {
      estimate(pair.estimator, span, load<T>(pair.target, span), mean_error);
    });
  }
};

struct Packet {
  Signs signs;
  double* scratch;

  RG_INLINE Shape shape() const { return {1, signs.size}; }
  DType dtype() const { return signs.values.dtype; }
};

// Packs the signs of values(span), a byte to a thread. A zero tosses a coin.
template <class Values>
RG_DEVICE void pack(uint8_t* bytes, int64_t size, uint32_t key, Block block, const Values& values) {
  for (int64_t byte = block.index * kThreads + threadIdx.x; 8 * byte < size;
       byte += block.count * kThreads) {
    const Span span = span_at(0, 8 * byte, size);
    const auto octet = values(span);
    uint32_t bits = 0;
    RG_EACH_LANE(i) {
      const bool coin = random_bits(key, uint32_t(span.col) + i) >> 31;
      if (i < span.count && (octet[i] == 0 ? coin : octet[i] > 0)) bits |= 1u << i;
    }
    bytes[byte] = uint8_t(bits);
  }
}

RG_DEVICE bool is_plus(const uint8_t* bytes, Span span, int lane) {
  return bytes[span.col / 8] >> lane & 1;
}

// Writes the signs, and posts the sum of magnitudes.
template <class T>
struct Pack : Sweep {
  RG_DEVICE void operator()(const Packet& packet, Block block) const {
    const Signs& signs = packet.signs;
    double sum = 0;
    pack(signs.bits, signs.size, signs.key, block, [&](Span span) {
      const Octet<T> octet = load<T>(signs.values, span.col, span.count);
      sum += sum_of_magnitudes(octet);
      return octet;
    });
    post(packet.scratch, block, sum);
  }
};

template <class T>
struct WriteScale {
  static int blocks(const Packet&) { return 1; }

  RG_DEVICE void operator()(const Packet& packet, Block) const {
    const double sum = total(packet.scratch, sweep_blocks(1, packet.signs.size));
    if (threadIdx.x == 0) *static_cast<T*>(packet.signs.scale) = T(sum / packet.shape().size());
  }
};

template <class T>
struct Unpack : Sweep {
  RG_DEVICE void operator()(const Packet& packet, Block block) const {
    const Signs& signs = packet.signs;
    const T plus = *static_cast<const T*>(signs.scale);
    sweep(packet.shape(), block, [&](Span span) {
      Octet<T> octet;
      RG_EACH_LANE(i) octet[i] = is_plus(signs.bits, span, i) ? plus : -plus;
      store(signs.values, span.col, octet, span.count);
    });
  }
};

struct Poll {
  Tally tally;

  RG_INLINE Shape shape() const { return {1, tally.size}; }
  DType dtype() const { return tally.scales.dtype; }
};

// The sum over the voters of weight(voter) times their signs.
template <class T, class Weight>
RG_DEVICE Octet<T> weighted_signs(const Tally& tally, Span span, const Weight& weight) {
  Octet<T> sums{};
  for (int64_t voter = 0; voter < tally.voters; ++voter) {
    const uint8_t* ballot = tally.ballots + voter * tally.stride;
    const T each = weight(voter);
    RG_EACH_LANE(i) sums[i] = count_ballot(sums[i], is_plus(ballot, span, i), each);
  }
  return sums;
}

struct Vote : Sweep {
  RG_DEVICE void operator()(const Poll& poll, Block block) const {
    const Tally& tally = poll.tally;
    const auto weight = [&](int64_t voter) { return tally.vote_weight(voter); };
    pack(static_cast<uint8_t*>(tally.result), tally.size, tally.key, block,
         [&](Span span) { return weighted_signs<float>(tally, span, weight); });
  }
};

template <class T>
struct AddMean : Sweep {
  RG_DEVICE void operator()(const Poll& poll, Block block) const {
    const Tally& tally = poll.tally;
    const auto weight = [&](int64_t voter) { return tally.mean_weight<T>(voter); };
    sweep(poll.shape(), block, [&](Span span) {
      T* target = static_cast<T*>(tally.result) + span.col;
      const Octet<T> mean = weighted_signs<T>(tally, span, weight);
      Octet<T> octet = load(target, span.count);
      RG_EACH_LANE(i) octet[i] += mean[i];
      store(target, octet, span.count);
    });
  }
};

}  // namespace

void ef21_update(const Queue& queue, Views estimators, Views targets) {
  std::vector<Pair> all;
  for (size_t i = 0; i < targets.size(); ++i) all.push_back({estimators[i], targets[i], nullptr});
  give_scratch(queue, all, Sweep::blocks<Pair>);
  by_compute_type(all, [&](auto zero, const auto& pairs) {
    launch(queue, pairs, SumErrors<decltype(zero)>{});
    launch(queue, pairs, Estimate<decltype(zero)>{});
  });
}

void pack_signs(const Queue& queue, const std::vector<Signs>& arrays) {
  std::vector<Packet> all = with_no_scratch<Packet>(arrays);
  give_scratch(queue, all, Sweep::blocks<Packet>);
  by_compute_type(all, [&](auto zero, const auto& packets) {
    launch(queue, packets, Pack<decltype(zero)>{});
    launch(queue, packets, WriteScale<decltype(zero)>{});
  });
}

void unpack_signs(const Queue& queue, const std::vector<Signs>& arrays) {
  by_compute_type(with_no_scratch<Packet>(arrays), [&](auto zero, const auto& packets) {
    launch(queue, packets, Unpack<decltype(zero)>{});
  });
}

void vote_signs(const Queue& queue, const std::vector<Tally>& tallies) {
  launch(queue, with_no_scratch<Poll>(tallies), Vote{});
}

void add_signs(const Queue& queue, const std::vector<Tally>& tallies) {
  by_compute_type(with_no_scratch<Poll>(tallies), [&](auto zero, const auto& polls) {
    launch(queue, polls, AddMean<decltype(zero)>{});
  });
}

}  // namespace rg::gpu

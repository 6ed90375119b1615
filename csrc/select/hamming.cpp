// Hashing vectors to bits, and k-means on the hashes. See `HashBits` and `KMeans` in calls.py.
#include <algorithm>

#include "core/runtime.h"
#include "core/tensor.h"

namespace {

constexpr Index kWordBits = 64;

struct HashArguments {
  FT_FIELDS(
  Tensor x, planes, hashes;
  Index threads;
  )
};

void hash_bits(const HashArguments& call) {
  constexpr Index kRows = 48;
  const Index length = call.x.size[1], heads = call.x.size[2], width = call.x.size[3];
  const Index bits = call.planes.size[0], rows = call.x.size[0] * length * heads;
  Buffer planes(width + 1, kWordBits);  // Transposed, with the thresholds last.
  planes.clear();
  for (Index b = 0; b < bits; ++b) {
    for (Index e = 0; e <= width; ++e) planes[e][b] = call.planes.at<float>(b, e);
  }
  run_tasks(ceil_div(rows, kRows), threads_for(double(rows) * width * bits, call.threads), [&] {
    return [&, x = Buffer(kRows, width), projections = Buffer(kRows, kWordBits)](Index task) {
      const Index start = task * kRows, count = std::min(kRows, rows - start);
      for (Index i = 0; i < count; ++i) {
        const Index token = (start + i) / heads;
        Rows::of_head(call.x, token / length, (start + i) % heads).read(token % length, x[i]);
      }
      matmul(projections, kOverwrite, plain(x), planes, {count, bits, width});
      for (Index i = 0; i < count; ++i) {
        uint64_t hash = 0;
        for (Index b = 0; b < bits; b += kLanes) {
          const Vec above = load(projections[i] + b) > load(planes[width] + b) ? splat(1) : Vec{};
          hash |= uint64_t(lanes_not_at_most(above, Vec{})) << b;
        }
        reinterpret_cast<uint64_t*>(call.hashes.data)[start + i] = hash;
      }
    };
  });
}

struct KMeansArguments {
  FT_FIELDS(
  Tensor hashes, real, initial, restarts;
  Index bits;
  Tensor groups, counts, centroids;
  Index threads;
  )
};

FT_INLINE Bits ones_per_nibble(Bits bits) {
  bits -= bits >> 1 & 0x55555555;
  return (bits & 0x33333333) + (bits >> 2 & 0x33333333);
}

// The clustering of one sample and head.
class Clustering {
  const KMeansArguments& call_;
  const Index n_, h_, clusters_;
  Index *groups_, *counts_;
  uint64_t* centroids_;
  std::vector<int32_t> ones_;  // For each cluster and bit, how many members have it set.

  // The nearest centroid of one hash per lane. Ties go to the lowest index.
  template <bool Wide>
  Ints nearest(Bits low, Bits high) const {
    Ints best{}, least = Ints{} + int32_t(kWordBits + 1);
    for (Index c = 0; c < clusters_; ++c) {
      Bits ones = ones_per_nibble(low ^ uint32_t(centroids_[c]));
      if constexpr (Wide) ones += ones_per_nibble(high ^ uint32_t(centroids_[c] >> 32));
      const Ints distance =
          (Ints)(((ones & 0x0f0f0f0f) + (ones >> 4 & 0x0f0f0f0f)) * 0x01010101 >> 24);
      best = distance < least ? Ints{} + int32_t(c) : best;
      least = distance < least ? distance : least;
    }
    return best;
  }

  void count_member(uint64_t hash, Index cluster, int32_t change) {
    counts_[cluster] += change;
    const Bits lane_bits = (Bits{} + 1) << (Bits)lane_numbers();
    for (Index b = 0; b < kWordBits; b += kLanes) {
      int32_t* ones = &ones_[cluster * kWordBits + b];
      store(ones, load<Ints>(ones) + (((lane_bits & uint32_t(hash >> b)) != 0) & change));
    }
  }

  void assign() {
    const Index length = call_.hashes.size[2];
    uint64_t centroid_bits = 0;
    for (Index c = 0; c < clusters_; ++c) centroid_bits |= centroids_[c];
    for (Index first = 0; first < length; first += kLanes) {
      const Index count = std::min<Index>(kLanes, length - first);
      const auto hash = [&](Index i) { return call_.hashes.at<uint64_t>(n_, h_, first + i); };
      uint32_t low[kLanes] = {}, high[kLanes] = {};
      for (Index i = 0; i < count; ++i) low[i] = hash(i), high[i] = hash(i) >> 32;
      // A half in which all centroids are zero adds the same distance to each.
      const Ints clusters = centroid_bits >> 32 ? nearest<true>(load<Bits>(low), load<Bits>(high))
                                                : nearest<false>(load<Bits>(low), Bits{});
      for (Index i = 0; i < count; ++i) {
        Index& group = groups_[first + i];
        if (clusters[i] == group || !call_.real.allows(n_, first + i)) continue;
        if (group >= 0) count_member(hash(i), group, -1);
        count_member(hash(i), group = clusters[i], 1);
      }
    }
  }

  void update(Index round) {
    for (Index c = 0; c < clusters_; ++c) {
      uint64_t majority = 0;
      for (Index b = 0; b < call_.bits; ++b) {
        majority |= uint64_t(2 * Index(ones_[c * kWordBits + b]) > counts_[c]) << b;
      }
      centroids_[c] = counts_[c] ? majority : call_.restarts.at<uint64_t>(round, c);
    }
  }

 public:
  Clustering(const KMeansArguments& call, Index n, Index h)
      : call_(call),
        n_(n),
        h_(h),
        clusters_(call.initial.size[2]),
        groups_(reinterpret_cast<Index*>(call.groups.address(n, h))),
        counts_(&call.counts.at<Index>(n, h)),
        centroids_(&call.centroids.at<uint64_t>(n, h)),
        ones_(clusters_ * kWordBits) {}

  void run() {
    std::fill_n(groups_, call_.hashes.size[2], -1);
    std::fill_n(counts_, clusters_, 0);
    for (Index c = 0; c < clusters_; ++c) centroids_[c] = call_.initial.at<uint64_t>(n_, h_, c);
    assign();
    for (Index round = 0; round < call_.restarts.size[0]; ++round) {
      update(round);
      assign();
    }
  }
};

void kmeans(const KMeansArguments& call) {
  const Index heads = call.hashes.size[1], units = call.hashes.size[0] * heads;
  const double work = 64. * units * call.hashes.size[2] * call.initial.size[2];
  run_tasks(units, threads_for(work, call.threads), [&] {
    return [&](Index unit) { Clustering(call, unit / heads, unit % heads).run(); };
  });
}

}  // namespace

FT_KERNEL(hash_bits)
FT_KERNEL(kmeans)

// A step of block-sparse attention, from the summaries that its state keeps. See
// functional/block_steps.py.
#include <cstring>
#include <limits>
#include <vector>

#include "core/runtime.h"
#include "select/summary.h"
#include "softmax/rows.h"

namespace {

constexpr Index kLine = 16;  // An entry of the summaries is whole lines of so many floats.

// Centres lie in the lanes: channel e of centre c is at e * slots + c. Spare slots repeat one.
Index slots_for(Index centres) { return centres > 4 ? 8 : centres > 2 ? 4 : centres; }

// Each block of a sample, from its first real key to its last. Returns how many are complete.
Index find_blocks(const Tensor& real, Index n, Index keys, Index size, std::vector<Span>& blocks) {
  blocks.clear(), blocks.reserve(keys / size + 1);
  for (Index j = 0;;) {
    while (j < keys && !real.allows(n, j)) ++j;
    if (j == keys) return blocks.size();
    Span block{j, j};
    Index count = std::min(size, keys - j);
    if (!real || (real.stride[1] == 1 && !std::memchr(&real.at<char>(n, j), 0, count))) {
      j += count, block.last = j - 1;
    } else {
      for (count = 0; count < size && j < keys; ++j) {
        if (real.allows(n, j)) ++count, block.last = j;
      }
    }
    blocks.push_back(block);
    if (count < size) return blocks.size() - 1;
  }
}

struct SummarizeCall {
  FT_FIELDS(
  Tensor k, key_mask, summaries;
  Index size, centres;
  Index only_new;  // Fill only the entry that the last key has added, if it has added one.
  Index threads;
  )
};

void summarize_blocks(const SummarizeCall& call) {
  const Index keys = call.k.size[1], heads = call.k.size[2], width = call.k.channels();
  if (call.only_new && keys % call.size) return;
  const Index entries = call.summaries.size[2], first = call.only_new ? entries - 1 : 0;
  const Index slots = slots_for(call.centres);
  run_tasks(call.k.size[0] * heads, call.threads, [&] {
    return
        [&, summary = Summary(call.size, width, call.centres),
         centres = Buffer(call.centres, width), blocks = std::vector<Span>()](Index task) mutable {
          const Index n = task / heads, g = task % heads;
          for (Index entry = first; entry < entries; ++entry) {
            std::memset(call.summaries.address(n, g, entry), 0, call.summaries.size[3]);
          }
          blocks.resize(find_blocks(call.key_mask, n, keys, call.size, blocks));
          for (const Span block : blocks) {
            const Index entry = block.last / call.size;
            if (entry < first || entry >= entries) continue;
            summary.start();
            for (Index j = block.first; j <= block.last; ++j) {
              if (call.key_mask.allows(n, j)) summary.add(Rows::of_head(call.k, n, g), j);
            }
            summary.finish(centres);
            char* target = call.summaries.address(n, g, entry);
            for (Index e = 0; e < width; ++e) {
              for (Index c = 0; c < slots; ++c, target += sizeof(float)) {
                std::memcpy(target, centres[c < call.centres ? c : 0] + e, sizeof(float));
              }
            }
          }
        };
  });
}

// It has one query, which stands at the last key.
struct StepCall : SoftmaxForward {
  FT_MORE_FIELDS(SoftmaxForward,
  Tensor summaries;
  Index size, centres, recent, top;
  )
};

// Query heads that share their keys. Each block is read once, for just those that chose it.
struct Unit {
  struct Taken {
    unsigned heads;  // A bit for each.
    Span block;
  };
  Index n, h, heads;
  std::vector<Taken> taken;  // Those of the same heads are neighbours.
  std::atomic<Index> finished{0};
};

class Choice {
  static constexpr int kAtOnce = kLanes < 8 ? 2 : 4;  // Blocks whose sums share the registers.
  const StepCall& call_;
  const Index slots_ = slots_for(call_.centres), floats_ = call_.summaries.size[3] / sizeof(float);
  const Index heads_ = std::min(call_.group(), RowAttention::kMostRows);
  Buffer row_{1, call_.width()}, queries_{heads_, floats_ + kLine};
  Buffer lines_{heads_ * kLine, kLine}, turned_{kLine, kLine};
  Buffer scores_{heads_, call_.summaries.size[2]};
  std::vector<Span> blocks_;
  std::vector<unsigned> takers_;  // For each block, a bit for each head.

  void read_query(Index n, Index h, float* target) {
    Rows::of_head(call_.q, n, h).read(0, row_[0]);
    // Each channel spills into the slots of those after it, which then overwrite it.
    for (Index e = 0; e < call_.width(); ++e, target += slots_) {
      const Vec x = splat(call_.scale < 0 ? -row_[0][e] : row_[0][e]);
      FT_UNROLL for (int c = 0; c < 8; c += kLanes) store(target + c, x);
    }
    std::fill_n(target, floats_ - call_.width() * slots_, 0.f);
  }

  const char* entry(const Unit& unit, Index block) const {
    const Index number = blocks_[block].last / call_.size;
    return call_.summaries.address(unit.n, unit.h / call_.group(), number);
  }

  // Row b of `target`: a line of partial sums for block `first` + b. The heads take turns to fetch
  // the next blocks, so that memory stays busy.
  FT_INLINE void multiply(const Unit& unit, int head, Index first, Index last,
                          Matrix target) const {
    const float* query = queries_[head];
    constexpr int kVectors = kLine / kLanes;
    const char *entries[kAtOnce], *later[kAtOnce];
    for (int b = 0; b < kAtOnce; ++b) {
      entries[b] = entry(unit, std::min(first + b, last));
      const bool fetches = b % int(unit.heads) == head;
      later[b] = fetches ? entry(unit, std::min(first + kAtOnce + b, last)) : entries[b];
    }
    Vec sums[kAtOnce][kVectors] = {};
    for (Index i = 0; i < floats_; i += kLine) {
      FT_UNROLL for (int b = 0; b < kAtOnce; ++b) {
        __builtin_prefetch(later[b] + i * sizeof(float));
        FT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Index at = i + v * kLanes;
          sums[b][v] += load(query + at) * load(entries[b] + at * sizeof(float));
        }
      }
    }
    FT_UNROLL for (int b = 0; b < kAtOnce; ++b) {
      FT_UNROLL for (int v = 0; v < kVectors; ++v) store(target[b] + v * kLanes, sums[b][v]);
    }
  }

  // Each block's best product with a centre. A NaN counts as infinite, and -inf is for no block.
  void fold(Matrix lines, Index count, float* scores) {
    transpose(turned_, lines, count, kLine);
    for (Index b = 0; b < count; b += kLanes) {
      Vec best = splat(std::numeric_limits<float>::lowest());
      for (Index c = 0; c < slots_; ++c) {
        Vec product{};
        for (Index i = c; i < kLine; i += slots_) product += load(turned_[i] + b);
        best = product == product ? max(best, product) : splat(kInfinity);
      }
      store(scores + b, lane_numbers() < int32_t(count - b) ? best : splat(-kInfinity));
    }
  }

  // The first of the highest scores, which then leaves the contest.
  static Index take_best(float* scores, Index count) {
    Vec peak = splat(-kInfinity), places{};
    for (Index b = 0; b < count; b += kLanes) {
      const Vec score = load(scores + b);
      places = score > peak ? (Vec)(lane_numbers() + int32_t(b)) : places;
      peak = max(peak, score);
    }
    const float highest = largest(peak);
    Index best = count;
    for (unsigned lanes = lanes_not_at_most(peak == highest ? splat(1) : Vec{}, Vec{}); lanes;
         lanes &= lanes - 1) {
      best = std::min<Index>(best, ((Ints)places)[__builtin_ctz(lanes)]);
    }
    scores[best] = -kInfinity;
    return best;
  }

  // Blocks 1 to `ranked` compete for `places`. All of them ended at least a block ago.
  void rank(const Unit& unit, Index ranked, Index places) {
    for (Index i = 0; i < unit.heads; ++i) read_query(unit.n, unit.h + i, queries_[i]);
    for (Index start = 0; start < ranked; start += kLine) {
      const Index count = std::min(kLine, ranked - start);
      for (Index b = 0; b < count; b += kAtOnce) {
        for (Index i = 0; i < unit.heads; ++i) {
          multiply(unit, i, 1 + start + b, ranked, lines_.from(i * kLine + b, 0));
        }
      }
      for (Index i = 0; i < unit.heads; ++i) {
        fold(lines_.from(i * kLine, 0), count, scores_[i] + start);
      }
    }
    for (Index place = 0; place < places; ++place) {
      for (Index i = 0; i < unit.heads; ++i) takers_[1 + take_best(scores_[i], ranked)] |= 1u << i;
    }
  }

 public:
  explicit Choice(const StepCall& call) : call_(call) {}

  void run(Unit& unit) {
    find_blocks(call_.key_mask, unit.n, call_.keys(), call_.size, blocks_);
    const Index blocks = blocks_.size(), forced = call_.recent + 2;
    const unsigned all = (1u << unit.heads) - 1;
    takers_.assign(blocks, all);
    unit.taken.reserve(blocks);
    if (blocks > call_.top) {
      std::fill_n(takers_.begin() + 1, blocks - forced, 0u);
      if (call_.top > forced) rank(unit, blocks - forced, call_.top - forced);
    }
    for (Index b = 0; b < blocks; ++b) {
      if (takers_[b]) unit.taken.push_back({takers_[b], blocks_[b]});
    }
    std::sort(unit.taken.begin(), unit.taken.end(), [](const auto& a, const auto& b) {
      return std::pair(a.heads, a.block.first) < std::pair(b.heads, b.block.first);
    });
  }
};

class Reader {
  const StepCall& call_;
  const Index width_ = RowAttention::state_width(call_);
  RowAttention attention_;
  Buffer sums_;
  std::vector<Span> spans_;

  // Takes some heads through `spans_`, and adds to their rows of `state`.
  void meet(const Unit& unit, unsigned bits, Matrix state) {
    Index heads[RowAttention::kMostRows], count = 0;
    for (; bits; bits &= bits - 1) heads[count++] = unit.h + __builtin_ctz(bits);
    QueryBlock block{unit.n, unit.h, 1, call_.sequence(0), 0};
    block.heads = heads;
    attention_.open(block, count, 0, count);
    for (Index i = 0; i < count; ++i) std::copy_n(state[heads[i] - unit.h], width_, sums_[i]);
    attention_.merge(sums_);
    attention_.meet({call_, block, spans_.data(), spans_.data() + spans_.size()});
    attention_.save(sums_);
    for (Index i = 0; i < count; ++i) std::copy_n(sums_[i], width_, state[heads[i] - unit.h]);
  }

 public:
  Reader(const StepCall& call, Index rows)
      : call_(call), attention_(call, rows), sums_(rows, width_) {}

  RowAttention& open(const Unit& unit) {
    attention_.open({unit.n, unit.h, 1, call_.sequence(0), 0}, unit.heads, 0, unit.heads);
    return attention_;
  }

  // The sums over `taken` from `begin` to `end`.
  void run(const Unit& unit, Index begin, Index end, Matrix state) {
    open(unit).save(state);
    while (begin < end) {
      const unsigned heads = unit.taken[begin].heads;
      for (spans_.clear(); begin < end && unit.taken[begin].heads == heads; ++begin) {
        spans_.push_back(unit.taken[begin].block);
      }
      meet(unit, heads, state);
    }
  }
};

// A task takes one piece of a unit's blocks, and the task that finishes last merges the pieces.
void block_step(const StepCall& call) {
  constexpr Index kPieces = 2;
  const Index group = call.group(), rows = std::min(group, RowAttention::kMostRows);
  const Index per_group = ceil_div(group, rows), per_sample = call.key_heads() * per_group;
  const Index count = call.batch() * per_sample, threads = threads_for(call.work(), call.threads);
  std::vector<Unit> units(count);
  run_tasks(count, threads, [&] {
    return [&, choice = Choice(call)](Index task) mutable {
      Unit& unit = units[task];
      const Index first = task % per_group * rows;
      unit.n = task / per_sample, unit.h = task % per_sample / per_group * group + first;
      unit.heads = std::min(rows, group - first);
      choice.run(unit);
    };
  });
  const Buffer saved(count * kPieces * rows, RowAttention::state_width(call));
  run_tasks(count * kPieces, threads, [&] {
    return [&, reader = Reader(call, rows)](Index task) mutable {
      Unit& unit = units[task / kPieces];
      const Index piece = task % kPieces, blocks = unit.taken.size();
      reader.run(unit, blocks * piece / kPieces, blocks * (piece + 1) / kPieces,
                 saved.from(task * rows, 0));
      if (++unit.finished < kPieces) return;
      RowAttention& whole = reader.open(unit);
      for (Index i = 0; i < kPieces; ++i) whole.merge(saved.from((task - piece + i) * rows, 0));
      whole.close();
    };
  });
}

}  // namespace

FT_KERNEL(summarize_blocks)
FT_KERNEL(block_step)

// Linear attention and the delta rule, one chunk after another.
#include <iterator>
#include <memory>

#include "runtime.h"
#include "scan_chunk.h"

namespace {

// A causal query also meets each key of its chunk. The backward pass prefers longer chunks all the
// same, as it keeps a state for each.
constexpr Index kCausalChunk = 16;
constexpr Index kWorthHandingOver = 128;  // Tokens.

// Neighboring streams that one thread takes in turns, and how far they have come.
struct Bundle {
  Stream first;
  Range unabsorbed, unanswered;  // Keys that all queries will see; queries.
  bool ends_sequence;
  std::vector<State> states;  // One per head.

  Index heads() const { return states.size(); }
  Bundle split_off_half() {
    const Index kept = heads() / 2;
    Bundle half{first.neighbor(kept), unabsorbed, unanswered, ends_sequence, {}};
    std::move(states.begin() + kept, states.end(), std::back_inserter(half.states));
    states.erase(states.begin() + kept, states.end());
    return half;
  }
};

class Scan {
  const ScanForward& call_;
  Team& team_;
  const bool streamed_;
  Chunk chunk_;
  Features queries_;
  Buffer scratch_, affinities_, numerators_;

  // factors[t] = scale / denominator_t.
  void normalize(const Stream& stream, const State& state, Index h, Index start, Index count,
                 Matrix decayed, float* factors) {
    const float scale = call_.scale, eps = call_.eps;
    const Index width = call_.width(), own_keys = call_.causal ? count : 0;
    const Rows saved = Rows::of_head(call_.denominators, stream.n, h);
    for (Index first = 0; first < count; first += kLanes) {
      const Index rows = std::min<Index>(kLanes, count - first);
      Vec terms[kLanes];  // Those beyond `rows` hold anything, and stay in their own lanes.
      FT_UNROLL for (Vec& term : terms) term = Vec{};
      const auto add = [&](Matrix entries, Vec weights) FT_INLINE_LAMBDA {
        FT_UNROLL for (int i = 0; i < kLanes; ++i) terms[i] += load(entries[i]) * weights;
      };
      for (Index e = 0; e < width; e += kLanes) {
        add(decayed.from(first, e), load(state.key_sum.data + e));
      }
      for (Index j = 0; j < own_keys; j += kLanes) add(affinities_.from(first, j), splat(1));
      const Vec denominators = sum_each(terms) * scale + eps;
      store(factors + first, scale / (denominators == 0 ? splat(1) : denominators));
      for (Index i = 0; i < rows; ++i) {
        store(saved.address(start + first + i), denominators[i]);
      }
    }
  }

  void answer(const Stream& stream, const State& state, Index h, Index start, Index count) {
    const Index value_width = call_.value_width();
    queries_.read(call_.feature, Rows::of_head(call_.q, stream.n, h), start, count);
    const Matrix decayed = chunk_.decay.scaled(queries_, chunk_.decay.from_start, count, scratch_);
    if (call_.causal) {
      chunk_.affinities(queries_, affinities_);
      matmul(numerators_, kOverwrite, plain(affinities_, Left::kLower), chunk_.values,
             {count, value_width, count});
    } else {
      numerators_.clear(count);
    }
    float factors[kChunk];
    std::fill_n(factors, kChunk, float(call_.scale));
    if (call_.normalize) normalize(stream, state, h, start, count, decayed, factors);
    // Straight into the output if it can be, where the next tile's arithmetic hides the stores.
    const Rows output = Rows::of_head(call_.output, stream.n, h);
    const bool direct = output.is_whole_vectors();
    matmul(direct ? output.in_place(start) : numerators_,
           {Onto::kScaledSum, factors, numerators_, streamed_}, plain(decayed), state.memory,
           {count, value_width, call_.width()});
    for (Index t = 0; !direct && t < count; ++t) output.write(start + t, numerators_[t]);
  }

  void offer_half(Bundle& bundle) {
    const Index tokens = bundle.unabsorbed.size() + bundle.unanswered.size();
    if (bundle.heads() < 2 || tokens < kWorthHandingOver) return;
    team_.offer([&] {
      const auto half = std::make_shared<Bundle>(bundle.split_off_half());
      return [half, &call = call_, &team = team_] { Scan(call, team).finish(*half); };
    });
  }

  void absorb_chunk(Bundle& bundle, Range tokens) {
    const Index start = tokens.begin;
    in_turns(call_, bundle.first, bundle.heads(), start, {&call_.k, &call_.v}, {},
             [&](const Stream& stream, Index i) {
               chunk_.read(stream, start, bundle.states[i], scratch_);
               chunk_.write_to(bundle.states[i], scratch_);
             });
  }

  void answer_chunk(Bundle& bundle, Range tokens) {
    const Index start = tokens.begin, count = tokens.size();
    const bool state_is_needed =
        bundle.unanswered.size() > 0 || (call_.final_memory && bundle.ends_sequence);
    const Tensors keys = {&call_.k, &call_.v, &call_.log_decay}, none = {};
    const Tensors queries = {&call_.q}, queries_and_output = {&call_.q, &call_.output};
    const auto visit = [&](const Stream& stream, Index i) {
      State& state = bundle.states[i];
      if (call_.causal) chunk_.read(stream, start, state, scratch_);
      for (Index member = 0; member < call_.group(); ++member) {
        answer(stream, state, stream.g * call_.group() + member, start, count);
      }
      if (call_.causal && state_is_needed) chunk_.write_to(state, scratch_);
    };
    in_turns(call_, bundle.first, bundle.heads(), start, call_.causal ? keys : none,
             streamed_ ? queries : queries_and_output, visit);
  }

 public:
  Scan(const ScanForward& call, Team& team)
      : call_(call),
        team_(team),
        streamed_(is_worth_streaming(call.output)),
        chunk_(call),
        queries_(call),
        scratch_(kChunk, call.width()),
        affinities_(kChunk, kChunk),
        numerators_(kChunk, call.value_width()) {}

  void finish(Bundle& bundle) {
    while (bundle.unabsorbed.size() > 0) {
      offer_half(bundle);
      absorb_chunk(bundle, bundle.unabsorbed.take(bundle.first.chunk));
    }
    while (bundle.unanswered.size() > 0) {
      offer_half(bundle);
      answer_chunk(bundle, bundle.unanswered.take(bundle.first.chunk));
    }
    if (streamed_) finish_streaming();
    for (Index i = 0; call_.final_memory && bundle.ends_sequence && i < bundle.heads(); ++i) {
      bundle.states[i].write(call_.final_memory, call_.final_key_sum, bundle.first.neighbor(i));
    }
  }
};

}  // namespace

void scan(const ScanForward& call) {
  if (all_empty({&call.output, &call.final_memory, &call.final_key_sum, &call.denominators}))
    return;
  prepare_output(call.output);
  const Streams streams(call, call.causal ? kCausalChunk : kChunk);
  const std::vector<Summary> summaries = summarize(streams);
  const Index heads = streams.bundle();
  Team team;
  team.run(streams.count() / heads, streams.threads, [&] {
    return [&, scan = Scan(call, team), bundle = Bundle{}](Index number) mutable {
      const Index task = number * heads;
      while (bundle.heads() < heads) bundle.states.emplace_back(call);
      bundle.first = streams[task];
      bundle.unanswered = bundle.first.queries;
      bundle.ends_sequence = (task + 1) % streams.segments == 0;
      for (Index i = 0; i < heads; ++i) {
        bundle.unabsorbed = initial_state(streams, summaries, task + i, bundle.states[i]);
      }
      scan.finish(bundle);
    };
  });
}

FT_KERNEL(scan)

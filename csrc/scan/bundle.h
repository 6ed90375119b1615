// Neighboring streams that one thread takes in turns, chunk by chunk. Their rows lie side by side,
// and memory delivers those much faster than one head's rows, which have gaps between them.
#pragma once

#include <array>
#include <iterator>
#include <memory>
#include <vector>

#include "core/runtime.h"
#include "scan/streams.h"

// What is left of each walk that a pass makes along a stream.
using Legs = std::array<Range, 3>;

// A `Pass` is one thread's working memory, made from a `Pass::Plan` that all threads share.
// It keeps a `Pass::Head` for each stream, and has
//   Legs start(task, head)  to set a head up;
//   void finish(bundle)     to walk the legs. It may be given a bundle that is half way.
template <class Pass>
class Bundle {
  using Plan = typename Pass::Plan;
  using Head = typename Pass::Head;
  static constexpr Index kWorthHandingOver = 128;  // Tokens.

  const Plan& plan_;
  Team& team_;
  Stream first_;
  Legs legs_;
  std::vector<Head> heads_;

  Bundle(const Plan& plan, Team& team, Stream first = {}, Legs legs = {})
      : plan_(plan), team_(team), first_(first), legs_(legs) {}

  void offer_half() {
    const Index kept = heads_.size() / 2;
    if (!kept || legs_[0].size() + legs_[1].size() + legs_[2].size() < kWorthHandingOver) return;
    team_.offer([&] {
      const std::shared_ptr<Bundle> half(new Bundle(plan_, team_, first_.neighbor(kept), legs_));
      std::move(heads_.begin() + kept, heads_.end(), std::back_inserter(half->heads_));
      heads_.erase(heads_.begin() + kept, heads_.end());
      return [half] { Pass(half->plan_).finish(*half); };
    });
  }

 public:
  // Runs the pass on all streams, `heads` at a time.
  static void run(const Plan& plan, Index heads) {
    const Streams& streams = plan.streams;
    Team team;
    team.run(streams.count() / heads, streams.threads, [&] {
      return [&, pass = Pass(plan), bundle = Bundle(plan, team)](Index number) mutable {
        while (Index(bundle.heads_.size()) < heads) bundle.heads_.emplace_back(streams.call);
        bundle.first_ = streams[number * heads];
        for (Index i = 0; i < heads; ++i) {
          bundle.legs_ = pass.start(number * heads + i, bundle.heads_[i]);
        }
        pass.finish(bundle);
      };
    });
  }

  // Calls visit(stream, head, tokens) on the pieces of a leg (see `Range::take`), and meanwhile
  // fetches the rows of the tensors for the next visit.
  template <class Visit>
  void walk(int leg, Index step, Tensors by_key, Tensors by_query, Visit visit) {
    while (legs_[leg].size() > 0) {
      offer_half();
      const Range tokens = legs_[leg].take(step);
      for (Index i = 0, heads = heads_.size(); i < heads; ++i) {
        const bool last = i + 1 == heads;
        announce(plan_.streams.call, first_.neighbor(last ? 0 : i + 1),
                 last ? legs_[leg].next(step) : tokens, by_key, by_query);
        visit(first_.neighbor(i), heads_[i], tokens);
      }
    }
  }

  template <class Visit>
  void each_head(Visit visit) {
    for (size_t i = 0; i < heads_.size(); ++i) visit(first_.neighbor(i), heads_[i]);
  }
};

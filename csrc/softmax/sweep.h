// The order in which the softmax kernels take their work.
#pragma once

#include <functional>
#include <optional>

#include "core/runtime.h"
#include "softmax/scores.h"

// Each tile of keys is copied once and then serves up to this many queries.
constexpr Index kLargestBlock = 8 * kTile;

// A thread's list of blocks, and the queries that they point to.
struct Blocks {
  std::vector<QueryBlock> list;
  std::vector<int32_t> order;

  // Calls visit(block, next) for one part of a head. At the end, `next` is `after`.
  template <class Visit>
  void for_each(const Schedule& schedule, Index n, Index h, Index part, Visit visit,
                const QueryBlock* after = nullptr) {
    schedule.list(n, h, part, list, order);
    for (size_t i = 0; i < list.size(); ++i) {
      visit(list[i], i + 1 < list.size() ? &list[i + 1] : after);
    }
  }
};

// Runs worker(block, next) on all blocks of all heads, in any order. A task is a part of a head.
// If heads are short and many it is a run of them, so that one is fetched during the one before.
template <class MakeWorker>
void for_all_blocks(const SoftmaxCall& call, MakeWorker make_worker) {
  constexpr Index kTasksPerThread = 8, kLongestRun = 8;
  const Index heads = call.batch() * call.heads(), threads = threads_for(call.work(), call.threads);
  if (!heads || !call.length()) return;
  const Index wanted = kTasksPerThread * threads;
  const Index largest = call.int8 ? 4 * kLargestBlock : kLargestBlock;  // Rounding outlasts a copy.
  const Schedule schedule(call, largest, threads == 1 ? 1 : ceil_div(wanted, heads));
  const bool in_runs = !call.indices && schedule.blocks() == 1;
  const Index run = in_runs ? std::clamp<Index>(heads / (2 * wanted), 1, kLongestRun) : 1;
  run_tasks(ceil_div(heads, run) * schedule.parts(), threads, [&] {
    return [&, worker = make_worker(), blocks = Blocks()](Index task) mutable {
      const Index first = task / schedule.parts() * run, end = std::min(first + run, heads);
      for (Index head = first; head < end; ++head) {
        std::optional<QueryBlock> after;
        if (head + 1 < end)
          after = schedule.block((head + 1) / call.heads(), (head + 1) % call.heads(), 0);
        blocks.for_each(schedule, head / call.heads(), head % call.heads(), task % schedule.parts(),
                        std::ref(worker), after ? &*after : nullptr);
      }
    };
  });
}

// The tensors whose rows a kernel touches: with each key, and as a query tile opens and closes.
struct Touched {
  Tensors by_key, on_opening, on_closing;
};

// Takes a block through its keys. A tile of queries is open only while they are within its reach,
// so a window streams through the cache. Calls open(tile, number), meet(keys, first tile, end of
// the tiles) and close(tile).
template <class Tile, class Call, class Open, class Meet, class Close>
void sweep(const Call& call, const QueryBlock& block, const QueryBlock* next_block,
           std::vector<Tile>& tiles, const Touched& touched, Open open, Meet meet, Close close) {
  const Index count = ceil_div(block.count, kTile);
  while (Index(tiles.size()) < count) tiles.emplace_back(call);
  Index opened = 0, closed = 0;
  KeyTile keys(call, block);
  for (bool more = keys.next(); more;) {
    KeyTile following = keys;
    more = following.next();
    const Index newest = keys.positions[keys.count - 1];
    for (; opened < count; ++opened) {
      const Span reach = call.reach(block.position(opened * kTile), block.sequence);
      if (keys.ascending && reach.first > newest) break;
      open(tiles[opened], opened);
    }
    Index done = closed;
    while (done < opened && (!more || (keys.ascending && tiles[done].last_key() <= newest))) ++done;

    Upcoming& upcoming = Upcoming::fresh();
    if (closed < done) block.announce(upcoming, closed, touched.on_closing);
    if (more) {
      block.announce(upcoming, opened, touched.on_opening);
      following.announce(upcoming, touched.by_key);
    } else if (next_block) {
      next_block->announce(upcoming, 0, touched.on_opening);
      KeyTile first(call, *next_block);
      if (first.next()) first.announce(upcoming, touched.by_key);
    }

    meet(keys, tiles.data() + closed, tiles.data() + opened);
    for (; closed < done; ++closed) close(tiles[closed]);
    keys = following;
  }
  for (; closed < count; ++closed) {  // These reach no key.
    open(tiles[closed], closed);
    close(tiles[closed]);
  }
}

// The order in which the softmax kernels take their work.
#pragma once

#include <functional>

#include "core/runtime.h"
#include "softmax/scores.h"

// Each tile of keys is copied once and then serves up to this many queries.
constexpr Index kLargestBlock = 8 * kTile;

// A thread's list of blocks, and the queries that they point to.
struct Blocks {
  std::vector<QueryBlock> list;
  std::vector<int32_t> order;

  // Calls visit(block, next) for one part of a head. At the end, `next` is null.
  template <class Visit>
  void for_each(const Schedule& schedule, Index n, Index h, Index part, Visit visit) {
    schedule.list(n, h, part, list, order);
    for (size_t i = 0; i < list.size(); ++i) {
      visit(list[i], i + 1 < list.size() ? &list[i + 1] : nullptr);
    }
  }
};

// Runs worker(block, next) on all blocks of all heads, in any order. A task is a part of a head.
// If each sequence is one block, it is a run of heads, each fetched during the one before.
template <class MakeWorker>
void for_all_blocks(const SoftmaxCall& call, MakeWorker make_worker) {
  constexpr Index kTasksPerThread = 8;
  const Index heads = call.batch() * call.heads(), threads = threads_for(call.work(), call.threads);
  if (!heads || !call.length()) return;
  const Index wanted = kTasksPerThread * threads;
  const Index largest = call.int8 ? 4 * kLargestBlock : kLargestBlock;  // Rounding outlasts a copy.
  const Schedule schedule(call, largest, threads == 1 ? 1 : ceil_div(wanted, heads));
  if (call.indices || schedule.blocks() > std::max<Index>(call.cu_seqlens.size[0] - 1, 1)) {
    return run_tasks(heads * schedule.parts(), threads, [&] {
      return [&, worker = make_worker(), blocks = Blocks()](Index task) mutable {
        // Neighbouring tasks differ in their head, and so share the rows of a mask.
        const Index place = task / call.heads();
        blocks.for_each(schedule, place / schedule.parts(), task % call.heads(),
                        place % schedule.parts(), std::ref(worker));
      };
    });
  }
  const Index count = heads * schedule.blocks(), longest = call.cu_seqlens ? 4 : 8;
  const Index run = std::clamp<Index>(count / (2 * wanted), 1, longest);
  const auto block_at = [&](Index i) {
    const Index sequence = i / call.heads();
    return schedule.block(sequence / schedule.blocks(), i % call.heads(),
                          sequence % schedule.blocks());
  };
  run_tasks(ceil_div(count, run), threads, [&] {
    return [&, worker = make_worker()](Index task) mutable {
      const Index end = std::min((task + 1) * run, count);
      QueryBlock next = block_at(task * run);
      for (Index i = task * run + 1; i < end; ++i) {
        const QueryBlock block = std::exchange(next, block_at(i));
        worker(block, &next);
      }
      worker(next, nullptr);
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
  // The end of a block's tiles, from `tile` on, that are open when they meet these keys.
  const auto reached = [&](const QueryBlock& queries, const KeyTile& keys, Index tile) {
    const Index newest = keys.positions[keys.count - 1];
    for (; tile * kTile < queries.count; ++tile) {
      const Span reach = call.reach(queries.position(tile * kTile), queries.sequence);
      if (keys.ascending && reach.first > newest) break;
    }
    return tile;
  };
  Index opened = 0, closed = 0;
  KeyTile keys(call, block);
  for (bool more = keys.next(); more;) {
    KeyTile following = keys;
    more = following.next();
    const Index newest = keys.positions[keys.count - 1];
    for (const Index end = reached(block, keys, opened); opened < end; ++opened) {
      open(tiles[opened], opened);
    }
    Index done = closed;
    while (done < opened && (!more || (keys.ascending && tiles[done].last_key() <= newest))) ++done;

    Upcoming& upcoming = Upcoming::fresh();
    const auto announce_meeting = [&](const QueryBlock& queries, const KeyTile& with, Index from) {
      with.announce(upcoming, touched.by_key);
      queries.announce(upcoming, from, reached(queries, with, from), touched.on_opening);
    };
    if (more) {
      announce_meeting(block, following, opened);
    } else if (next_block) {
      if (KeyTile first(call, *next_block); first.next()) announce_meeting(*next_block, first, 0);
    }
    block.announce(upcoming, closed, done, touched.on_closing);

    meet(keys, tiles.data() + closed, tiles.data() + opened);
    for (; closed < done; ++closed) close(tiles[closed]);
    keys = following;
  }
  for (; closed < count; ++closed) {  // These reach no key.
    open(tiles[closed], closed);
    close(tiles[closed]);
  }
}

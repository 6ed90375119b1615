#include "softmax/tiles.h"

#include <numeric>

Schedule::Schedule(const SoftmaxCall& call, Index largest_block, Index wanted_parts)
    : call_(call), summary_(call.mask), bounds_{0} {
  const Index length = call.length();
  if (call.groups_each()) {
    const Index parts = std::max(ceil_div(length, kLongestPart),
                                 std::min(wanted_parts, ceil_div(length, kLongestPart / 4)));
    for (Index part = 1; part <= parts; ++part) bounds_.push_back(length * part / parts);
    return;
  }
  if (call.indices) {
    const Index groups = call.indices.size[2] + 1;  // The last holds the queries without one.
    const Index parts = std::min(wanted_parts, groups);
    for (Index part = 1; part <= parts; ++part) bounds_.push_back(groups * part / parts);
    return;
  }
  // Several blocks to a part, or the parts of a causal call could not be made even.
  const Index share = wanted_parts == 1 ? length : length / (4 * wanted_parts);
  const Index block_size = std::clamp(ceil_div(share, kTile) * kTile, kTile, largest_block);
  starts_.reserve(ceil_div(length, block_size) + call.cu_seqlens.size[0] + 1);
  starts_.push_back(0);
  for (Index start = 0; start < length; starts_.push_back(start)) {
    start = std::min(start + block_size, call.cu_seqlens ? call.sequence(start).last + 1 : length);
  }
  if (wanted_parts > 1) {
    std::vector<double> work(blocks());
    for (Index i = 0; i < blocks(); ++i) {
      const QueryBlock queries = block(0, 0, i);
      work[i] = double(queries.count) * (queries.reach(call).size() + kTile);
    }
    const double part_work = std::accumulate(work.begin(), work.end(), 0.0) / wanted_parts;
    double done = 0;
    for (Index i = 0; i < blocks(); done += work[i++]) {
      if (i && done + work[i] / 2 > part_work * bounds_.size()) bounds_.push_back(i);
    }
  }
  bounds_.push_back(blocks());
}

QueryBlock Schedule::block(Index n, Index h, Index number) const {
  const Index start = starts_[number];
  QueryBlock block{n, h, starts_[number + 1] - start, call_.sequence(start), start};
  if (call_.mask) block.summary = &summary_;
  return block;
}

void Schedule::list(Index n, Index h, Index part, std::vector<QueryBlock>& blocks,
                    std::vector<int32_t>& order) const {
  const Index length = call_.length(), begin = bounds_[part], end = bounds_[part + 1];
  blocks.clear();
  if (!call_.indices) {
    for (Index i = begin; i < end; ++i) blocks.push_back(block(n, h, i));
    return;
  }
  if (call_.groups_each()) {
    return list_by_group(n, h, queries(part), {0, call_.indices.size[2] - 1}, blocks, order);
  }
  list_by_group(n, h, {0, length - 1}, {begin, end - 1}, blocks, order);
}

// A counting sort of the queries by group.
void Schedule::list_by_group(Index n, Index h, Span queries, Span wanted,
                             std::vector<QueryBlock>& blocks, std::vector<int32_t>& order) const {
  const Index groups = call_.indices.size[2], each = std::max<Index>(call_.groups_each(), 1);
  const auto for_each_pair = [&](auto visit) {
    for (Index i = queries.first; i <= queries.last; ++i) {
      for (Index slot = 0; slot < each; ++slot) {
        visit(i, std::min<uint64_t>(call_.groups.at<Index>(n, h, i, slot), groups));
      }
    }
  };
  std::vector<Index> starts(groups + 3);
  for_each_pair([&](Index, Index group) { ++starts[group + 2]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  order.resize(queries.size() * each);
  for_each_pair([&](Index i, Index group) { order[starts[group + 1]++] = i; });
  for (Index group = wanted.first; group <= wanted.last; ++group) {
    for (Index at = starts[group]; at < starts[group + 1]; at += kTile) {
      const Index count = std::min(kTile, starts[group + 1] - at);
      blocks.push_back(
          {n, h, count, {0, call_.keys() - 1}, 0, &order[at], group < groups ? group : -1});
    }
  }
}

void QueryBlock::announce(Upcoming& upcoming, Index tile, Index end_tile, Tensors tensors) const {
  const Index first = tile * kTile, end = std::min(end_tile * kTile, count);
  for (const Tensor* tensor : tensors) {
    Rows::of_head(*tensor, n, h).announce(upcoming, end - first, [&](Index i) {
      return position(first + i);
    });
  }
}

KeyTile::KeyTile(const SoftmaxCall& call, const QueryBlock& block)
    : call_(&call), block_(&block), ascending(!block.listed) {
  if (ascending) {
    const Span keys = block.reach(call);
    cursor_ = keys.size() ? start_of_tile(keys.first) : keys.first, end_ = keys.last + 1;
  } else if (block.group >= 0) {
    end_ = call.indices.size[3];
  }
}

KeyTile::KeyTile(const SoftmaxCall& call, const QueryBlock& block, Span keys)
    : call_(&call), block_(&block), cursor_(keys.first), end_(keys.last + 1), ascending(true) {
  if (!call.int8 || !keys.size()) return;
  cursor_ = start_of_tile(cursor_);
  if (keys.last < block.reach(call).last) end_ = start_of_tile(end_);
}

// In bytes, the weights of a tile share a scale. So tiles are counted from the first real key of
// the sequence, and neither padding nor the way in which work is cut changes a result.
Index KeyTile::start_of_tile(Index position) const {
  if (!call_->int8) return position;
  const Tensor& real = call_->key_mask;
  Index j = block_->sequence.first, before = 0;
  if (!real) return position - (position - j) % kTile;
  for (; real.stride[1] == 1 && j + 8 <= position; j += 8) {
    before += load<uint64_t>(&real.at<char>(block_->n, j)) * 0x0101010101010101 >> 56;
  }
  for (; j < position; ++j) before += real.allows(block_->n, j);
  for (before %= kTile; before && position > block_->sequence.first;) {
    before -= real.allows(block_->n, --position);
  }
  return position;
}

// Eight keys at a time, where their flags are adjacent.
void KeyTile::skip_padding() {
  const Tensor& real = call_->key_mask;
  if (real.stride[1] == 1) {
    while (cursor_ + 8 <= end_ && !load<uint64_t>(&real.at<char>(block_->n, cursor_))) cursor_ += 8;
  }
  while (cursor_ < end_ && !real.allows(block_->n, cursor_)) ++cursor_;
}

// Takes a tile of consecutive keys, unless there may be padding among them.
bool KeyTile::take_run() {
  const Tensor& real = call_->key_mask;
  if (real) skip_padding();
  count = std::clamp<Index>(end_ - cursor_, 0, kTile);
  if (real && count) {
    if (real.stride[1] != 1 || std::memchr(&real.at<char>(block_->n, cursor_), 0, count)) {
      return false;
    }
  }
  const Bits first = (Bits)lane_numbers() + uint32_t(cursor_);
  FT_UNROLL for (uint32_t j = 0; j < kTile; j += kLanes) store(positions + j, first + j);
  cursor_ += count;
  return true;
}

void KeyTile::take_one_by_one() {
  for (count = 0; count < kTile && cursor_ < end_;) {
    const Index j = ascending
                        ? cursor_
                        : call_->indices.at<Index>(block_->n, block_->h, block_->group, cursor_);
    ++cursor_;
    if (j >= 0 && j < call_->keys() && call_->key_mask.allows(block_->n, j)) {
      positions[count++] = j;
    } else if (ascending) {
      skip_padding();
    }
  }
}

bool KeyTile::next() {
  const QueryBlock& block = *block_;
  const auto is_hidden = [&] {
    const Span queries{block.start, block.start + block.count - 1};
    return block.summary->of(block.n, block.h, queries, {positions[0], positions[count - 1]}) ==
           MaskSummary::kAlters;
  };
  do {
    if (cursor_ >= end_ && later_ != no_later_) cursor_ = later_->first, end_ = later_++->last + 1;
    if (!ascending || !take_run()) take_one_by_one();
  } while (count && block.summary && is_hidden());
  return count;
}

void KeyTile::announce(Upcoming& upcoming, Tensors tensors) const {
  for (const Tensor* tensor : tensors) {
    rows_of(*tensor).announce(upcoming, count, [&](Index j) { return positions[j]; });
  }
}

void KeyTile::read_keys(Matrix target) const {
  read_rows(rows_of(call_->k).in_pairs(call_->paired), target);
}

void KeyTile::read_rows(const Rows& source, Matrix target) const {
  if (is_consecutive(0, count)) return source.read(positions[0], count, target);
  for (Index j = 0; j < count; ++j) source.read(positions[j], target[j]);
}

void KeyTile::read(Matrix keys, Matrix values, float filler) const {
  const Rows v = rows_of(call_->v);
  read_keys(keys);
  read_rows(v, values);
  for (Index j = 0; call_->mask && j < count; ++j) {
    if (is_finite(keys[j], call_->depth(), call_->paired) && is_finite(values[j], v.width))
      continue;
    std::fill_n(keys[j], call_->depth(), filler);
    std::fill_n(values[j], v.width, 0.f);
  }
}

bool KeyTile::read_mask(Index h, Index query, Index begin, Index end, float* target) const {
  const Rows mask = Rows::of_matrix(call_->mask, block_->n, h);
  const Index entries = end - begin;
  if (is_consecutive(begin, end)) {
    mask.columns(positions[begin], entries).read(query, target);
  } else {
    for (Index j = 0; j < entries; ++j) {
      const char* entry = mask.address(query) + positions[begin + j] * mask.column_bytes;
      target[j] = mask.dtype != Dtype::kBool ? load<float>(entry) : *entry ? 0 : -kInfinity;
    }
  }
  std::fill(target + entries, target + whole_vectors(entries), -kInfinity);
  unsigned allowed = 0;
  for (Index j = 0; j < entries; j += kLanes) {
    allowed |= lanes_not_at_most(load(target + j), splat(-kInfinity));
  }
  return allowed;
}

void QueryTile::read(const SoftmaxCall& call, const QueryBlock& block, Index number, Matrix rows) {
  count = std::min(kTile, block.count - number * kTile);
  for (Index i = 0; i < count; ++i)
    place(i, call, block.position(number * kTile + i), block.sequence);
  for (Index i = count; i < whole_vectors(count); ++i) leave_empty(i);

  const Rows q = Rows::of_head(call.q, block.n, block.h).in_pairs(call.paired);
  for (Index i = 0; block.listed && i < count; ++i) q.read(positions[i], rows[i]);
  Matrix source = block.listed ? rows : q.view(positions[0], count, rows);
  if (!call.paired) {  // Scaling would round them.
    fill(rows, count, q.width, [source, scale = float(call.scale)](Index i, Index e) {
      return load(source[i] + e) * scale;
    });
    source = rows;
  }
  transpose(transposed, source, count, q.width);
}

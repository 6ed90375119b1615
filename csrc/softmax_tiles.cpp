#include "softmax_tiles.h"

#include <numeric>

SoftmaxCall::Span SoftmaxCall::reach(Index i) const {
  Index begin = 0, end = keys();
  if (cu_seqlens) {
    const Index* bounds = &cu_seqlens.at<Index>(0);
    const Index* after = std::upper_bound(bounds, bounds + cu_seqlens.size[0], i);
    begin = after[-1], end = after[0];
  }
  return {std::clamp(i + first, begin, end), std::clamp(i + last, begin - 1, end - 1)};
}

double SoftmaxCall::work() const {
  const Index seen = indices ? indices.size[3] : std::clamp<Index>(last - first + 1, 0, keys());
  // A lone query costs as much as several, since reading its keys takes longer than using them.
  return double(batch()) * heads() * (length() + 4) * (seen + 16) * (width() + value_width());
}

Schedule::Schedule(const SoftmaxCall& call, Index largest_block, Index wanted_parts)
    : call_(call), bounds_{0} {
  const Index length = call.length();
  if (call.indices) {
    block_size_ = kTile;
    const Index groups = call.indices.size[2] + 1;  // The last holds the queries without one.
    const Index parts = std::min(wanted_parts, groups);
    for (Index part = 1; part <= parts; ++part) bounds_.push_back(groups * part / parts);
    return;
  }
  // Several blocks to a part, or the parts of a causal call could not be made even.
  const Index share = wanted_parts == 1 ? length : length / (4 * wanted_parts);
  block_size_ = std::clamp(ceil_div(share, kTile) * kTile, kTile, largest_block);
  std::vector<double> work(ceil_div(length, block_size_));
  for (size_t block = 0; block < work.size(); ++block) {
    const Index start = block * block_size_, count = std::min(block_size_, length - start);
    const Index keys = call.reach(start + count - 1).last - call.reach(start).first;
    work[block] = double(count) * (std::max<Index>(keys, 0) + kTile);
  }
  const double part_work = std::accumulate(work.begin(), work.end(), 0.0) / wanted_parts;
  double done = 0;
  for (size_t block = 0; block < work.size(); done += work[block++]) {
    if (block && done + work[block] / 2 > part_work * bounds_.size()) bounds_.push_back(block);
  }
  bounds_.push_back(work.size());
}

SoftmaxCall::Span Schedule::keys_of(Index part) const {
  if (call_.indices) return {0, call_.keys() - 1};
  const Index end = std::min(bounds_[part + 1] * block_size_, call_.length());
  return {call_.reach(bounds_[part] * block_size_).first, call_.reach(end - 1).last};
}

void Schedule::list(Index n, Index h, Index part, std::vector<QueryBlock>& blocks,
                    std::vector<int32_t>& order) const {
  const Index length = call_.length(), begin = bounds_[part], end = bounds_[part + 1];
  blocks.clear();
  if (!call_.indices) {
    for (Index start = begin * block_size_; start < std::min(end * block_size_, length);
         start += block_size_) {
      blocks.push_back({n, h, std::min(block_size_, length - start), start, nullptr, -1});
    }
    return;
  }
  // A counting sort of the queries by group.
  const Index groups = call_.indices.size[2];
  std::vector<int32_t> group_of(length);
  std::vector<Index> starts(groups + 3);
  for (Index i = 0; i < length; ++i) {
    group_of[i] = std::min<uint64_t>(call_.groups.at<Index>(n, h, i), groups);
    ++starts[group_of[i] + 2];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  order.resize(length);
  for (Index i = 0; i < length; ++i) order[starts[group_of[i] + 1]++] = i;
  for (Index group = begin; group < end; ++group) {
    for (Index at = starts[group]; at < starts[group + 1]; at += block_size_) {
      const Index count = std::min(block_size_, starts[group + 1] - at);
      blocks.push_back({n, h, count, 0, &order[at], group < groups ? group : -1});
    }
  }
}

void QueryBlock::announce(Upcoming& upcoming, Index tile, Tensors tensors) const {
  const Index first = tile * kTile;
  for (const Tensor* tensor : tensors) {
    Rows::of_head(*tensor, n, h).announce(upcoming, std::min(kTile, count - first), [&](Index i) {
      return position(first + i);
    });
  }
}

KeyTile::KeyTile(const SoftmaxCall& call, const QueryBlock& block)
    : call_(&call), block_(&block), ascending(!block.listed) {
  if (ascending) {
    cursor_ = call.reach(block.start).first;
    end_ = call.reach(block.start + block.count - 1).last + 1;
  } else if (block.group >= 0) {
    end_ = call.indices.size[3];
  }
}

bool KeyTile::next() {
  if (ascending && !call_->key_mask) {
    count = std::clamp<Index>(end_ - cursor_, 0, kTile);
    for (Index j = 0; j < kTile; j += kLanes) {
      store(positions + j, (Bits)lane_numbers() + uint32_t(cursor_ + j));
    }
    cursor_ += count;
    return count;
  }
  Index found = 0, cursor = cursor_;
  for (; found < kTile && cursor < end_; ++cursor) {
    const Index j =
        ascending ? cursor : call_->indices.at<Index>(block_->n, block_->h, block_->group, cursor);
    if (j >= 0 && j < call_->keys() && call_->key_mask.allows(block_->n, j)) positions[found++] = j;
  }
  cursor_ = cursor;
  return (count = found);
}

void KeyTile::announce(Upcoming& upcoming, Tensors tensors) const {
  for (const Tensor* tensor : tensors) {
    Rows::of_head(*tensor, block_->n, call_->key_head(block_->h))
        .announce(upcoming, count, [&](Index j) { return positions[j]; });
  }
}

void KeyTile::read_keys(Matrix target) const {
  const Rows k =
      Rows::of_head(call_->k, block_->n, call_->key_head(block_->h)).in_pairs(call_->paired);
  for (Index j = 0; j < count; ++j) k.read(positions[j], target[j]);
}

void KeyTile::read_values(Matrix target) const {
  const Rows v = Rows::of_head(call_->v, block_->n, call_->key_head(block_->h));
  for (Index j = 0; j < count; ++j) v.read(positions[j], target[j]);
  if (call_->paired) pair_rows(target, count, v.width);
}

void KeyTile::read_mask(Index query, Index begin, Index end, float* target) const {
  const Rows mask = Rows::of_matrix(call_->mask, block_->n, block_->h);
  if (ascending && positions[end - 1] - positions[begin] == end - 1 - begin) {
    return mask.columns(positions[begin], end - begin).read(query, target);
  }
  for (Index j = begin; j < end; ++j) {
    const char* entry = mask.address(query) + positions[j] * mask.column_bytes;
    target[j - begin] = mask.dtype != Dtype::kBool ? load<float>(entry) : *entry ? 0 : -kInfinity;
  }
}

void QueryTile::read(const SoftmaxCall& call, const QueryBlock& block, Index number, Matrix rows) {
  count = std::min(kTile, block.count - number * kTile);
  const Rows q = Rows::of_head(call.q, block.n, block.h).in_pairs(call.paired);
  const float scale = call.scale;
  for (Index i = 0; i < count; ++i) {
    positions[i] = block.position(number * kTile + i);
    const SoftmaxCall::Span span = call.reach(positions[i]);
    first[i] = span.first, last[i] = span.last;
    q.read(positions[i], rows[i]);
    if (call.paired) continue;  // Scaling would round them.
    for (Index e = 0; e < q.width; e += kLanes) store(rows[i] + e, load(rows[i] + e) * scale);
  }
  for (Index i = count; i < whole_vectors(count); ++i) positions[i] = first[i] = 0, last[i] = -1;
  transpose(transposed, rows, count, q.width);
}

Scores::Scores(const SoftmaxCall& call)
    : Buffer(kTile, kTile),
      call_(call),
      mask_rows_(call.mask ? kTile : 0, kTile),
      bias_(call.mask ? kTile : 0, kTile) {}

bool Scores::read_mask(const QueryTile& queries, const KeyTile& keys, const Patch& patch) {
  const Index rows = std::min(patch.lanes, queries.count - patch.lane);
  unsigned open = 0;
  for (Index i = 0; i < rows; ++i) {
    keys.read_mask(queries.positions[patch.lane + i], patch.key, patch.key + patch.keys,
                   mask_rows_[i]);
    for (Index j = patch.keys; j < whole_vectors(patch.keys); ++j) mask_rows_[i][j] = -kInfinity;
    for (Index j = 0; j < patch.keys; j += kLanes) {
      open |= lanes_not_at_most(load(mask_rows_[i] + j), splat(-kInfinity));
    }
  }
  if (open) transpose(bias_.from(0, patch.lane), mask_rows_, rows, patch.keys);
  return open;
}

bool Scores::compute(const QueryTile& queries, const KeyTile& keys, Matrix key_rows,
                     const Patch& patch) {
  const bool masked = bool(call_.mask);
  if (masked && !read_mask(queries, keys, patch)) return false;
  const float scale = call_.scale;
  matmul(from(0, patch.lane), call_.paired ? Onto{Onto::kOverwriteScaled, &scale} : kOverwrite,
         plain(key_rows.from(patch.key, 0)).in_pairs(call_.paired),
         queries.transposed.from(0, patch.lane), {patch.keys, patch.lanes, call_.depth()});
  const float self_bias = call_.self_bias;
  if (!masked && !patch.ragged && !self_bias) return true;

  const Vec forbidden = splat(-kInfinity);
  const Matrix scores = *this, bias = bias_;
  for (Index lane = patch.lane; lane < patch.lane + patch.lanes; lane += kLanes) {
    const Ints first = load<Ints>(queries.first + lane), last = load<Ints>(queries.last + lane);
    const Ints own = load<Ints>(queries.positions + lane);
    for (Index j = 0, end = patch.keys; j < end; ++j) {
      const Ints position = Ints{} + keys.positions[patch.key + j];
      Vec score = load(scores[j] + lane);
      if (masked) {
        const Vec added = load(bias[j] + lane);
        score = added == forbidden ? forbidden : score + added;
      }
      if (self_bias) score = position == own ? score + self_bias : score;
      store(scores[j] + lane, ((position - first) | (last - position)) < 0 ? forbidden : score);
    }
  }
  return true;
}

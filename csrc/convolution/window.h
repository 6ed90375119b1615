// A short causal convolution of each channel: its arguments, its tasks, and its sliding window.
#pragma once

#include <limits>

#include "core/runtime.h"
#include "core/tensor.h"
#include "dense/activation.h"

struct ConvolutionCall {
  FT_FIELDS(
  Tensor x;  // (N,L,C)
  Tensor weight, bias;  // (C,K) and (C). The last tap meets the newest token.
  Tensor state;  // (N,K-1,C): the inputs before the first. Absent ones are zeros.
  Tensor key_mask, cu_seqlens;
  Index silu;
  Index threads;
  )
};

// Some channels of some tokens of one sample.
struct Piece {
  Index sample, start, stop, first_channel, channels;
  Index span;  // Numbers the pieces that have these channels.

  // Its channels of an (N, rows, C) tensor.
  Rows of(const Tensor& t) const {
    const Index bytes = t.element_size();
    return {t.address(sample, 0, first_channel), t.dtype, t.stride[1] * bytes, t.stride[2] * bytes,
            channels};
  }
};

// How a call is cut up. It does not depend on the threads, so neither do the sums over pieces.
class Pieces {
  static constexpr Index kTokens = 256;
  static constexpr Index kChannels = 512;   // The taps and the window stay in the first cache.
  static constexpr double kWorkOfSilu = 8;  // In multiplications.

  const ConvolutionCall& call_;
  const Index length_ = call_.x.size[1], channels_ = call_.x.size[2];
  const Index per_sample_ = std::max<Index>(ceil_div(length_, kTokens), 1);

 public:
  explicit Pieces(const ConvolutionCall& call) : call_(call) {}

  Index spans() const { return call_.x.size[0] * per_sample_; }
  Index widest() const { return std::min(channels_, kChannels); }

  // Calls worker(piece) for each piece. Each thread makes one worker.
  template <class MakeWorker>
  void run(MakeWorker make_worker) const {
    const double work =
        (call_.weight.size[1] + kWorkOfSilu) * call_.x.size[0] * length_ * channels_;
    run_tasks(spans() * ceil_div(channels_, kChannels), threads_for(work, call_.threads), [&] {
      return [this, worker = make_worker()](Index task) mutable { worker(piece(task)); };
    });
  }

 private:
  Piece piece(Index task) const {
    const Index span = task % spans(), first = task / spans() * kChannels;
    const Index start = span % per_sample_ * kTokens, stop = std::min(start + kTokens, length_);
    return {span / per_sample_, start, stop, first, std::min(kChannels, channels_ - first), span};
  }
};

// The last K real inputs, in a ring. Position p < 0 is row K - 1 + p of the state.
class Window {
 public:
  static constexpr Index kZeros = std::numeric_limits<Index>::min();  // A position.

  Window(const ConvolutionCall& call, Index width)
      : call_(call), taps_(size() + 1, width), ring_(size(), width) {
    taps_.clear();
  }

  Index size() const { return call_.weight.size[1]; }
  // Where in the ring the input for tap j is.
  Index slot(Index j) const { return oldest_ + j - (oldest_ + j < size() ? 0 : size()); }
  const float* input(Index j) const { return ring_[slot(j)]; }
  const float* tap(Index j) const { return taps_[j]; }
  Activation activation() const { return call_.silu ? Activation::kSilu : Activation::kNone; }
  bool is_real(Index t) const { return call_.key_mask.allows(piece_.sample, t); }

  // Turns to a piece. Returns whether it has a real token.
  bool open(const Piece& piece) {
    const bool has_taps = piece_.channels && piece_.first_channel == piece.first_channel;
    piece_ = piece;
    if (!has_taps) read_taps();
    for (Index t = piece.start; t < piece.stop; ++t) {
      if (is_real(t)) return true;
    }
    return false;
  }

  // Replaces the oldest input.
  void push(Index position) {
    float* row = ring_[oldest_];
    oldest_ = slot(1);
    if (position >= 0) return piece_.of(call_.x).read(position, row);
    if (position != kZeros) return piece_.of(call_.state).read(size() - 1 + position, row);
    std::fill_n(row, whole_vectors(piece_.channels), 0.f);
  }

  // Goes through the piece and up to `beyond` real tokens after it. It calls admit(position),
  // which must push, for all that enters the window, and then visit(t) for each real token from
  // the start of the piece on. Returns whether it reached the end of the sample.
  template <class Admit, class Visit>
  bool slide(Index beyond, Admit admit, Visit visit) {
    const Index length = call_.x.size[1], reach = size() - 1;
    Index t = piece_.start;
    for (Index found = 0; found < reach && t > 0;) found += is_real(--t);
    for (Index j = -reach; j < 0; ++j) admit(call_.state ? j : kZeros);
    for (Index boundary = boundary_after(t); t < length; ++t) {
      if (t >= piece_.stop && !beyond) break;
      if (t == boundary) {
        for (Index j = 0; j < reach; ++j) admit(kZeros);
        boundary = boundary_after(t);
      }
      if (!is_real(t)) continue;
      admit(t);
      if (t >= piece_.start) visit(t);
      if (t >= piece_.stop) --beyond;
    }
    return t == length;
  }

  // Calls take(column, bias + the sum of tap · input) for each vector of the piece's channels.
  template <class Take>
  FT_INLINE void convolve(Take take) const {
    const Index taps = size();
    each_strip(piece_.channels, [&](Index column, auto vectors) FT_INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      Vec sums[kVectors];
      FT_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load(tap(taps) + column + v * kLanes);
      for (Index j = 0; j < taps; ++j) {
        const float *weights = tap(j) + column, *inputs = input(j) + column;
        FT_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[v] += load(weights + v * kLanes) * load(inputs + v * kLanes);
        }
      }
      FT_UNROLL for (int v = 0; v < kVectors; ++v) take(column + v * kLanes, sums[v]);
    });
  }

 private:
  const ConvolutionCall& call_;
  Buffer taps_;  // The last row is the bias.
  Buffer ring_;
  Piece piece_{};
  Index oldest_ = 0;

  void read_taps() {
    Tensor by_tap = call_.weight;
    std::swap(by_tap.stride[0], by_tap.stride[1]);
    const Index first = piece_.first_channel, count = piece_.channels;
    Rows::of_table(by_tap).columns(first, count).read(0, size(), taps_);
    if (call_.bias) Rows::of_vector(call_.bias).columns(first, count).read(0, taps_[size()]);
  }

  // Where the packed sequence ends that holds token t.
  Index boundary_after(Index t) const {
    if (!call_.cu_seqlens) return call_.x.size[1];
    Index low = 0, high = call_.cu_seqlens.size[0] - 1;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      (call_.cu_seqlens.at<int64_t>(middle) <= t ? low : high) = middle;
    }
    return call_.cu_seqlens.at<int64_t>(high);
  }
};

inline void prepare_sequence(Tensor contiguous) {
  contiguous.size[3] = 1;
  prepare_output(contiguous);
}

// Writes zeros, from the row `spare`, for the padded tokens of a piece.
inline void clear_padding(const Window& window, const Piece& piece, Rows target, Buffer& spare) {
  spare.clear();
  for (Index t = piece.start; t < piece.stop; ++t) {
    if (!window.is_real(t)) target.write(t, spare[0]);
  }
}

// One query's softmax-weighted sum of keys, built up a span of keys at a time from rough scores.
// Scores are in base 2. Only the keys that carry weight are scored again, more exactly.
#pragma once

#include "budget.h"
#include "products.h"
#include "sums.h"

// The running softmax: total and sum are relative to 2^peak.
struct Softmax {
  float* sum;
  float peak = -kInfinity;
  float total = 0;

  void raise_peak(float to, int64_t width) {
    if (!(to > peak)) return;
    if (peak > -kInfinity) {
      const float factor = exp2(splat(peak - to))[0];
      total *= factor;
      scale_row(sum, factor, width);
    }
    peak = to;
  }
};

// Keys of a span, by their place in it, each with a score or a weight.
class KeyList {
 public:
  int count = 0;
  int32_t* index = nullptr;
  float* value = nullptr;

  void clear(int capacity) {
    count = 0;
    index = index_.reserve(capacity + 2 * kLanes);
    value = value_.reserve(capacity + 2 * kLanes);
  }

  // Keeps those of `n` places that choose(i) selects, with their index_at(i) and value_at(i).
  template <class Choose, class IndexAt, class ValueAt>
  void select(int n, Choose choose, IndexAt index_at, ValueAt value_at) {
    clear(n);
    int kept = 0;
    int32_t* const indices = index;
    float* const values = value;
    for (int i = 0; i < n; i += kLanes) {
      const Mask mask = choose(i);
      store_selected(indices + kept, mask, index_at(i));
      store_selected(values + kept, mask, Ints(value_at(i)));
      kept += count_lanes(mask);
    }
    count = kept;
  }

  void select_above(const float* x, int n, float threshold) {
    select(
        n, [=](int i) { return greater(load(x + i), splat(threshold)); },
        [](int i) { return lane_numbers() + i; }, [=](int i) { return load(x + i); });
  }

  // Keeps the entries of `from` with a value in (low, high].
  void select_between(const KeyList& from, float low, float high) {
    const auto value_at = [x = from.value](int i) { return load(x + i); };
    select(
        from.count,
        [=](int i) {
          return greater(value_at(i), splat(low)) & ~greater(value_at(i), splat(high));
        },
        [x = from.index](int i) { return load_words(x + i); }, value_at);
  }

  int padded() const { return round_up(count, kLanes); }

 private:
  Buffer<int32_t> index_;
  Buffer<float> value_;
};

// A threshold, near the largest, such that the weights up to it sum to no more than `limit`, or
// their squares do. Weights are at most 1.
template <bool Squares>
float light_threshold(const float* weights, int n, float limit) {
  if (!(limit > 1e-30f)) return -1;  // every key is heavy, even those whose weight underflowed
  // The answer lies between limit / n and limit. Try six points between, then six closer ones.
  constexpr int kPoints = 6;
  float low = limit / n, range = std::min<float>(n, 1.01f / low);
  for (int round = 0; round < (n > 4 * kLanes ? 2 : 1); ++round) {
    range = std::sqrt(std::sqrt(std::sqrt(range)));
    float point[kPoints];
    Floats sum[kPoints] = {};
    for (int p = 0; p < kPoints; ++p) point[p] = (p ? point[p - 1] : low * range) * range;
    for (int i = 0; i < n; i += kLanes) {
      const Floats w = load(weights + i), x = Squares ? w * w : w;
      UNROLL for (int p = 0; p < kPoints; ++p) sum[p] = x <= splat(point[p]) ? sum[p] + x : sum[p];
    }
    UNROLL for (int p = 0; p < kPoints; ++p) low = sum_lanes(sum[p]) <= limit ? point[p] : low;
  }
  return Squares ? std::sqrt(low) : low;
}

class Attention {
 public:
  const Query* query;
  Softmax softmax;
  float least_peak = -kInfinity;  // a lower bound on the peak over all spans

  struct Span {
    const Rows& keys;
    Run run;
    float gain;
    float share() const { return float(run.count) / keys.count; }
  };

  // Adds a span from its byte scores, touching only the keys that matter: the heaviest as floats,
  // the next as shorts, the rest as bytes. Declines, changing nothing, if too many keys matter.
  bool add_sparse(const Span& span, float* scores, const Budget& budget, float noise) {
    static thread_local struct {
      KeyList candidates, floats, shorts, bytes;
    } lists;
    auto& [candidates, floats, shorts, bytes] = lists;
    const Rows& keys = span.keys;
    const float top = top_score(scores, span.run.count), slack = kSigmas * noise * kLog2E;
    const float cut = std::log2(budget.dropped_mass() / keys.count) - 2 * slack;
    if (!(cut > -90)) return false;
    candidates.select_above(scores, span.run.count, top + cut);
    if (candidates.count == 0) return true;

    const int n = candidates.padded();
    pad_tail(candidates.value, candidates.count, -kInfinity);
    const float total = total_with(exponentiate(candidates.value, top, candidates.value, n), top) *
                        std::exp2(-slack);
    const float light_mass = budget.byte_mass(noise) * span.share() * total;
    const float light = std::max(0.f, light_threshold<false>(candidates.value, n, light_mass));
    const float squares = budget.short_squares() * span.share() * square(total);
    floats.select_between(candidates, light, kInfinity);
    if (floats.count > kDenseShare * span.run.count + kLanes) return false;
    pad_tail(floats.value, floats.count, 0);
    const float heavy =
        floats.count ? light_threshold<true>(floats.value, floats.padded(), squares) : 0;
    shorts.select_between(floats, light, heavy);
    floats.select_between(candidates, std::max(light, heavy), kInfinity);
    if (shorts.count + 2 * floats.count > kDenseShare * span.run.count + 2 * kLanes) return false;

    // Rounding a weight at random is unbiased, and drops most keys that weigh under one unit.
    const float deviation = budget.sampling_noise() * std::sqrt(span.share()) * total;
    const float unit = std::max({light / 254, 2 * deviation / std::sqrt(float(n)),
                                 square(deviation) / (light_mass + deviation), 1e-30f});
    const int units = sample(candidates, light, unit, bytes);

    const float peak = std::max(rescore<float>(span, floats), rescore<int16_t>(span, shorts));
    softmax.raise_peak(units ? std::max(peak, top + std::log2(unit)) : peak, keys.width);
    float centred_mass = add_exact<int16_t>(span, shorts);
    if (units) {
      const float weight = unit * std::exp2(top - softmax.peak);
      add_bytes(span, bytes, weight);
      centred_mass += weight * units;
    }
    add_scaled(softmax.sum, keys.centre.data(), centred_mass, keys.width);
    softmax.total += centred_mass + add_exact<float>(span, floats);
    return true;
  }

  // Scores again, as floats, the keys whose short scores are too noisy. Declines if they are many.
  bool sharpen(const Span& span, float* scores, const Budget& budget, float noise) const {
    static thread_local KeyList heavy;
    static thread_local Buffer<float> scratch;
    const float mass = budget.unrescored_mass(noise);
    if (mass >= 1) return true;
    const int count = span.run.count, n = round_up(count, kLanes);
    float* weights = scratch.reserve(n);
    const float top = top_score(scores, count);
    const float total = total_with(exponentiate(scores, top, weights, n), top);
    const float light = light_threshold<false>(weights, n, mass * span.share() * total);
    heavy.select_above(weights, count, std::max(light, 0.f));
    if (heavy.count > 0.2f * count) return false;
    rescore<float>(span, heavy);
    for (int i = 0; i < heavy.count; ++i) scores[heavy.index[i]] = heavy.value[i];
    return true;
  }

  // Turns a span's final scores into weights. The caller adds the weighted keys to the sum.
  void weigh(const Span& span, float* scores) {
    const int n = round_up(span.run.count, kLanes);
    pad_tail(scores, span.run.count, -kInfinity);
    softmax.raise_peak(largest(scores, n), span.keys.width);
    softmax.total += exponentiate(scores, softmax.peak, scores, n);
  }

 private:
  // Rescoring this share of the keys as shorts costs as much as two dense float products.
  static constexpr float kDenseShare = 0.5f;

  struct Places {
    const int32_t* index;
    int64_t first;
    int64_t operator[](int i) const { return first + index[i]; }
  };

  float top_score(float* scores, int count) const {
    pad_tail(scores, count, -kInfinity);
    return std::max({largest(scores, round_up(count, kLanes)), softmax.peak, least_peak});
  }

  // A lower bound on the total over all spans, relative to 2^top.
  float total_with(float span_total, float top) const {
    return std::max(1.f, span_total + softmax.total * std::exp2(softmax.peak - top));
  }

  // Replaces the list's values by scores, and returns the largest.
  template <class T>
  float rescore(const Span& span, KeyList& list) const {
    dot_rows<T>(*query, span.keys, Places{list.index, span.run.first}, list.count, span.gain,
                list.value);
    pad_tail(list.value, list.count, -kInfinity);
    return largest(list.value, list.padded());
  }

  // Adds rescored keys to the sum, and returns their weight.
  template <class T>
  float add_exact(const Span& span, KeyList& list) {
    const Rows& keys = span.keys;
    const Places places{list.index, span.run.first};
    const float mass = exponentiate(list.value, softmax.peak, list.value, list.padded());
    if constexpr (!kIsFloat<T>)
      for (int i = 0; i < list.count; ++i) list.value[i] *= keys.shorts.step[places[i]];
    add_rows([&](int i) { return keys.row<T>(places[i]); }, list.count, list.value, keys.width,
             softmax.sum);
    return mass;
  }

  static Floats dither(Ints index) {
    using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));
    const Words mixed = Words(index) * 0x85ebca6bu;
    return to_floats(Ints((mixed ^ mixed >> 15) * 0xc2b2ae35u >> 9)) * 0x1p-23f;
  }

  // Lists the light candidates whose weight rounds to one unit or more. Returns the units in all.
  static int sample(const KeyList& candidates, float light, float unit, KeyList& out) {
    const auto index_at = [x = candidates.index](int i) { return load_words(x + i); };
    const auto units_at = [=, x = candidates.value, inverse = 1 / unit](int i) {
      const Floats weight = load(x + i);
      return weight > splat(light) ? Floats{}
                                   : floor(fma(weight, splat(inverse), dither(index_at(i))));
    };
    out.select(
        candidates.count, [=](int i) { return greater(units_at(i), Floats{}); }, index_at,
        units_at);
    pad_tail(out.value, out.count, 0);
    return int(
        fold_sum(out.padded(), [&](Floats s, int64_t i) { return s + load(out.value + i); }));
  }

  // Adds keys that each weigh `weight` times their value.
  void add_bytes(const Span& span, KeyList& list, float weight) {
    static thread_local Buffer<int8_t> scratch;
    const Rows& keys = span.keys;
    const float* step = keys.bytes.step.data() + span.run.first;
    int8_t* weights = scratch.reserve(list.padded());
    std::fill_n(list.index + list.count, 4, list.index[0]);
    // A byte key's own step joins its weight, which is then rounded again to fit a byte.
    for (int i = 0; i < list.count; ++i) list.value[i] *= step[list.index[i]];
    const float unit = largest(list.value, list.padded()) / 254;
    for (int i = 0; i < list.count; i += kLanes) {
      const Floats units = load(list.value + i) * (1 / unit) + dither(~load_words(list.index + i));
      store(weights + i, round_to_ints(floor(units)));
    }
    add_byte_rows(keys.row<int8_t>(span.run.first), keys.width, list.index, weights, list.count,
                  unit * weight, softmax.sum);
  }
};

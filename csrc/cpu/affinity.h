// The cache term: exp(beta * z K^T) L, for a group of panels, kept relative to each query's
// largest exponent so that it can be ranked where it would underflow.
//
// A span of products stays in the L2 cache with queries along the lanes. With labels, the product
// with L is then one vector addition a key; with dense values it is a weighted sum of their rows.
#pragma once

#include "refactor.h"

// The one-hot labels or the dense values of the keys.
struct Values {
  int classes = 0;
  const int64_t* labels = nullptr;  // [S], in any order, fastest sorted
  const float* dense = nullptr;     // [S, width()]
  int width() const { return round_up(classes, kLanes); }
};

class Affinity {
 public:
  Affinity(const Rows& keys, const Values& values, float beta, float tolerance, bool winograd,
           Team team)
      : keys_(keys),
        values_(values),
        beta_(beta),
        tolerance_(tolerance),
        winograd_(winograd),
        team_(team) {}

  // Each softmax's sum, of values.width() zeros, becomes that query's cache term over 2^peak.
  void operator()(const Query* z, Group group, Softmax* out) const {
    static thread_local MixedPanel panels[kMaxGroup];
    for (int p = 0; p < group.panels(); ++p) {
      const Query* own = z + group.first(p);
      panels[p].assign(own, group.size(p), keys_, winograd_, true, [&](int i, float step) {
        return shorts_serve_cache(worst_noise(own[i], step, keys_), beta_, tolerance_);
      });
    }
    const int span = group.panel_size <= kFewQueries
                         ? 340 * kBlock
                         : 960 / round_up(group.panel_size, 16) * kBlock;
    for (int64_t first = 0; first < keys_.count; first += span) {
      const Run run{first, int(std::min<int64_t>(span, keys_.count - first))};
      for (int p = 0; p < group.panels(); ++p)
        panels[p].visit([&](const auto& panel) {
          Softmax* own = out + group.first(p);
          panel.few() ? add_span_for_few(panel, run, own) : add_span(panel, run, own);
        });
    }
  }

 private:
  const Rows& keys_;
  const Values& values_;
  float beta_, tolerance_;
  bool winograd_;
  Team team_;

  // Rescaling costs a pass over the classes, so a new peak leaves headroom for later spans.
  float cover(Softmax& term, float peak) const {
    if (peak > term.peak) term.raise_peak(std::ceil(peak) + 4, values_.width());
    return term.peak;
  }

  void add_values(Run run, Weights weights, int queries, Softmax* out) const {
    const int width = values_.width();
    add_matrix(values_.dense + run.first * width, run.count, width, weights, queries, out[0].sum,
               width, team_);
  }

  // With most lanes idle, keys take the lanes instead.
  template <class T>
  void add_span_for_few(const Panel<T>& panel, Run run, Softmax* out) const {
    static thread_local Buffer<float> scratch;
    const int64_t stride = query_stride(run.count), n = round_up(run.count, kLanes);
    float* scores = scratch.reserve(panel.count * stride);
    products_by_query(panel, keys_, run, beta_ * kLog2E, scores, nullptr, team_);
    for (int i = 0; i < panel.count; ++i) {
      float* weights = scores + i * stride;
      exponentiate(weights, cover(out[i], largest(weights, n)), weights, n);
      if (!values_.labels) continue;
      const int64_t* labels = values_.labels + run.first;
      for (int j = 0; j < run.count;) {
        const int64_t label = labels[j];
        double sum = 0;
        do sum += weights[j];
        while (++j < run.count && labels[j] == label);
        out[i].sum[label] += float(sum);
      }
    }
    if (!values_.labels) add_values(run, {scores, stride, 1}, panel.count, out);
  }

  template <class T>
  void add_span(const Panel<T>& panel, Run run, Softmax* out) const {
    static thread_local Buffer<float> scratch;
    const int lanes = panel.vectors * kLanes;
    float* scores = scratch.reserve(round_up(run.count, kBlock) * lanes);
    products_by_row(panel, keys_, run, beta_ * kLog2E, scores, team_);
    alignas(64) float peaks[kPanel];
    for (int lane = 0; lane < lanes; lane += kLanes)
      store(peaks + lane, largest_by_lane(scores + lane, run.count, lanes));
    for (int i = 0; i < panel.count; ++i) peaks[i] = cover(out[i], peaks[i]);
    if (values_.labels)
      add_by_label(scores, run, lanes, panel.count, peaks, out);
    else
      add_dense(scores, run, lanes, panel.count, peaks, out);
  }

  void add_by_label(const float* scores, Run run, int lanes, int queries, const float* peaks,
                    Softmax* out) const {
    static thread_local Buffer<float> scratch;
    const int64_t* labels = values_.labels + run.first;
    const auto [lowest, highest] = std::minmax_element(labels, labels + run.count);
    const int first = *lowest / kLanes * kLanes, classes = round_up(*highest + 1 - first, kLanes);
    float* sums = scratch.reserve(int64_t(classes) * lanes);  // [class][lane]
    std::fill_n(sums, classes * lanes, 0.f);
    sum_by_label(scores, labels, run.count, lanes, peaks, sums, first);
    for (int lane = 0; lane < lanes; lane += kLanes) {
      for (int c = 0; c < classes; c += kLanes) {
        alignas(64) float by_query[kLanes][kLanes];
        transpose_square(sums + c * lanes + lane, lanes, by_query[0], kLanes);
        for (int i = lane; i < std::min(lane + kLanes, queries); ++i)
          add_scaled(out[i].sum + first + c, by_query[i - lane], 1, kLanes);
      }
    }
  }

  // A run of equal labels is summed in registers.
  template <int N = kTileVectors>
  static void sum_by_label(const float* scores, const int64_t* labels, int count, int lanes,
                           const float* peaks, float* sums, int first) {
    if constexpr (N > 1)
      if (lanes < N * kLanes)
        return sum_by_label<N - 1>(scores, labels, count, lanes, peaks, sums, first);
    for (int j = 0; j < count;) {
      const int64_t label = labels[j];
      Floats sum[N] = {};
      do {
        UNROLL for (int v = 0; v < N; ++v) {
          sum[v] += exp2(load(scores + (j * N + v) * kLanes) - load(peaks + v * kLanes));
        }
      } while (++j % 256 && j < count && labels[j] == label);
      float* out = sums + (label - first) * N * kLanes;
      UNROLL for (int v = 0; v < N; ++v) store(out + v * kLanes, load(out + v * kLanes) + sum[v]);
    }
  }

  void add_dense(float* scores, Run run, int lanes, int queries, const float* peaks,
                 Softmax* out) const {
    for (int j = 0; j < run.count; ++j) {
      for (int lane = 0; lane < lanes; lane += kLanes) {
        float* score = scores + j * lanes + lane;
        store(score, exp2(load(score) - load(peaks + lane)));
      }
    }
    add_values(run, {scores, 1, lanes}, queries, out);
  }
};

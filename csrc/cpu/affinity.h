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

// A panel in shorts where they will do, and in floats otherwise.
class MixedPanel {
 public:
  template <class ShortsServe>
  void assign(const Query* queries, int count, const Rows& rows, bool winograd,
              ShortsServe shorts_serve) {
    use_shorts_ = rows.has_shorts;
    if (use_shorts_) shorts_.assign(queries, count, rows.width, winograd);
    for (int i = 0; i < count && use_shorts_; ++i)
      use_shorts_ = shorts_serve(i, shorts_.worst_noise(i, rows));
    if (!use_shorts_) floats_.assign(queries, count, rows.width, false);
  }

  template <class Visit>
  void visit(Visit with_panel) const {
    use_shorts_ ? with_panel(shorts_) : with_panel(floats_);
  }

 private:
  bool use_shorts_ = false;
  Panel<int16_t> shorts_;
  Panel<float> floats_;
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
      panels[p].assign(z + group.first(p), group.size(p), keys_, winograd_, [&](int, float noise) {
        return shorts_serve_cache(noise, beta_, tolerance_);
      });
    }
    const int span = 60 * kBlock * 16 / round_up(group.panel_size, 16) / kBlock * kBlock;
    for (int64_t first = 0; first < keys_.count; first += span) {
      const Run run{first, int(std::min<int64_t>(span, keys_.count - first))};
      for (int p = 0; p < group.panels(); ++p)
        panels[p].visit([&](const auto& panel) { add_span(panel, run, out + group.first(p)); });
    }
  }

 private:
  const Rows& keys_;
  const Values& values_;
  float beta_, tolerance_;
  bool winograd_;
  Team team_;

  template <class T>
  void add_span(const Panel<T>& panel, Run run, Softmax* out) const {
    static thread_local Buffer<float> scratch;
    const int lanes = panel.vectors * kLanes;
    float* scores = scratch.reserve(round_up(run.count, kBlock) * lanes);
    products_by_row(panel, keys_, run, beta_ * kLog2E, scores, team_);
    alignas(64) float peaks[kPanel];
    for (int lane = 0; lane < lanes; lane += kLanes)
      store(peaks + lane, largest_by_lane(scores + lane, run.count, lanes));
    for (int i = 0; i < panel.count; ++i) {
      // Rescaling costs a pass over the classes, so leave some headroom for later spans.
      if (peaks[i] > out[i].peak) out[i].raise_peak(std::ceil(peaks[i]) + 4, values_.width());
      peaks[i] = out[i].peak;
    }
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
    const int width = values_.width();
    add_matrix(values_.dense + run.first * width, run.count, width, {scores, 1, lanes}, queries,
               out[0].sum, width, team_);
  }
};

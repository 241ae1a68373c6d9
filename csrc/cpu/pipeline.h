// The whole method for a batch of queries: normalise, refactor, cache term, text term, ranking.
// A task takes a group of panels through every step, so nothing larger than that is ever stored.
#pragma once

#include <optional>

#include "search.h"

struct Formula {
  float alpha, beta, tau, logit_scale;
  bool normalize, refactor, raw_text, balance;
};

// Where a call's results go. Each pointer may be null.
struct Results {
  float* refactored = nullptr;  // [Q, D]. If set, nothing else is computed.
  float* logits = nullptr;      // [Q, C]
  float* peaks = nullptr;       // [Q]. If set, those two are partial sums, relative to 2^peak
  int64_t* labels = nullptr;    // [Q]
  const int64_t* targets = nullptr;
  int64_t* places = nullptr;   // [Q]: how many classes rank ahead of the target
  float margin = 0;            // a lead below this share of a row's scale is in doubt
  const Grid* grid = nullptr;  // if set, only its counts are computed, or with `peaks` its sums
};

class Cache {
 public:
  int dim = 0;
  bool winograd = false;
  Rows keys;
  std::optional<Rows> text;
  Values values;
  Buffer<float> padded_values;
  Buffer<float> text_bias;  // [values.width()], or empty
  Buffer<float> balance;    // [values.width()]: each class's factor
  Buffer<float> excluded;   // [values.width()]: -infinity where a class is never predicted, else 0

  // Returns the rows in doubt: those that are not finite, and near ties if labels are asked for.
  // poll() is called between tasks, and may throw.
  template <class Poll>
  std::vector<int64_t> run(const float* queries, int64_t count, const Formula& formula,
                           float tolerance, const Results& results, Team team, Poll poll) const {
    if (count == 0) return {};
    std::vector<char> doubtful(count);
    const int64_t panel_size =
        std::min(count, round_up(ceil_div(count, ceil_div(count, kPanel)), kLanes));
    const int64_t panels = ceil_div(count, panel_size);
    const auto run_panels = [&](int64_t first, int64_t n, Team inner) {
      poll();
      const int64_t begin = first * panel_size, end = std::min(count, (first + n) * panel_size);
      Task{*this, formula, tolerance, results, begin, {int(end - begin), int(panel_size)}, inner}(
          queries + begin * dim, doubtful.data() + begin);
    };
    // Too few panels to go round are taken one at a time, by all threads together.
    const int64_t threads = team.threads(), spare = panels % threads;
    const int64_t alone = panels - (spare <= std::max<int64_t>(1, threads / 8) ? spare : 0);
    const bool large = keys.count * keys.width > (8 << 20) && values.classes <= 16384;
    const int64_t group = large ? std::clamp<int64_t>(alone / threads, 1, kMaxGroup) : 1;
    const int64_t grouped = alone / (group * threads) * threads;
    team.for_each(grouped + alone - grouped * group, [&](int64_t task) {
      if (task < grouped)
        run_panels(task * group, group, Team());
      else
        run_panels(grouped * group + task - grouped, 1, Team());
    });
    for (int64_t panel = alone; panel < panels; ++panel) run_panels(panel, 1, team);

    std::vector<int64_t> rows;
    for (int64_t i = 0; i < count; ++i)
      if (doubtful[i]) rows.push_back(i);
    return rows;
  }

 private:
  struct Task {
    const Cache& cache;
    const Formula& formula;
    float tolerance;
    const Results& results;
    int64_t first;
    Group group;
    Team team;

    void operator()(const float* source, char* doubtful) const {
      static thread_local Buffer<float> row_scratch, term_scratch;
      const Rows& keys = cache.keys;
      const int64_t width = keys.width, size = group.count * width;
      float* rows = row_scratch.reserve(4 * size);
      Query raw[kMaxGroup * kPanel], refactored[kMaxGroup * kPanel];
      bool valid[kMaxGroup * kPanel];
      for (int i = 0; i < group.count; ++i) {
        valid[i] = read_query(source + int64_t(i) * cache.dim, rows + i * width);
        raw[i] = make_query(rows + i * width, keys, rows + size + i * width);
      }

      const Query* z = raw;
      if (formula.refactor) {
        float* out = rows + 2 * size;
        Refactor(keys, formula.tau, formula.beta, tolerance, cache.winograd, team)(
            raw, group, out, results.refactored && results.peaks ? results.peaks + first : nullptr);
        for (int i = 0; i < group.count; ++i) {
          float* row = out + i * width;
          if (results.refactored)
            doubtful[i] = !emit(row, valid[i], width, cache.dim, results.refactored, i);
          else
            refactored[i] = make_query(row, keys, row + size);
        }
        if (results.refactored) return;
        z = refactored;
      }

      if (results.grid) return search(z, formula.raw_text ? raw : z);

      const int64_t classes = cache.values.width();
      float* sums = term_scratch.reserve(group.count * classes);
      std::fill_n(sums, group.count * classes, 0.f);
      Softmax terms[kMaxGroup * kPanel];
      for (int i = 0; i < group.count; ++i) terms[i].sum = sums + i * classes;
      Affinity(keys, cache.values, formula.beta, tolerance, cache.winograd, team)(z, group, terms);
      for (int i = 0; results.peaks && i < group.count; ++i)
        results.peaks[first + i] = terms[i].peak;

      bool unusual[kMaxGroup] = {};
      for (int p = 0; p < group.panels(); ++p) {
        const int begin = group.first(p), n = group.size(p);
        float scales[kPanel];
        for (int i = 0; i < n; ++i) scales[i] = scale_cache_term(terms[begin + i]);
        if (cache.text && !results.peaks)
          add_text((formula.raw_text ? raw : z) + begin, n, terms + begin, scales);
        for (int i = begin; i < begin + n; ++i) {
          unusual[p] |= !scale_is_usual(scales[i - begin], formula.logit_scale, cache.dim);
          doubtful[i] = results.labels ? !rank(terms[i].sum, valid[i], scales[i - begin], i)
                                       : !emit(terms[i].sum, valid[i], classes,
                                               cache.values.classes, results.logits, i);
        }
      }
      if (!cache.text || !formula.refactor || formula.raw_text || tolerance == 0) return;
      for (int p = 0; p < group.panels(); ++p) {
        const int begin = group.first(p);
        if (!unusual[p]) continue;
        Task{cache, formula, 0, results, first + begin, {group.size(p), group.panel_size}, team}(
            source + int64_t(begin) * cache.dim, doubtful + begin);
      }
    }

    void search(const Query* z, const Query* text_queries) const {
      Search search(cache.keys, cache.values, *results.grid, cache.winograd, team);
      for (int p = 0; p < group.panels(); ++p) {
        const int begin = group.first(p), n = group.size(p);
        search.sum_classes(z + begin, n);
        if (results.peaks) {
          const int64_t size = int64_t(results.grid->nodes) * cache.values.classes;
          for (int64_t i = 0, row = first + begin; i < n; ++i, ++row)
            results.peaks[row] = search.copy_sums(i, results.logits + row * size);
          continue;
        }
        search.compare(results.targets + first + begin, n,
                       formula.balance ? cache.balance.data() : nullptr);
        const float* text =
            cache.text ? text_terms(text_queries + begin, n, [](int, float) { return false; })
                       : nullptr;
        for (int i = 0; i < n; ++i) {
          search.count(i, results.targets[first + begin + i],
                       text ? text + i * text_stride() : nullptr, cache.excluded.data());
        }
      }
      if (!results.peaks) search.publish();
    }

    // A bad query is replaced by a harmless one, so that it cannot disturb its panel.
    bool read_query(const float* source, float* row) const {
      const int width = cache.keys.width;
      copy_padded(source, cache.dim, row, width);
      if (formula.normalize) {
        const double length = normalize(row, width);
        if (length > 0 && std::isfinite(length)) return true;
      } else if (all_finite(row, width)) {
        return true;
      }
      std::fill_n(row, width, 0.f);
      row[0] = 1;
      return false;
    }

    // Writes row i of a result, and says whether it is finite.
    bool emit(float* row, bool valid, int64_t width, int64_t n, float* out, int i) const {
      if (!valid) std::fill_n(row, width, kNaN);
      std::copy_n(row, n, out + (first + i) * n);
      return all_finite(row, width);
    }

    // Makes the sum alpha * c, and returns its largest magnitude. Ranking with no text needs only
    // the ratios, which do not underflow.
    float scale_cache_term(const Softmax& term) const {
      const bool relative = results.peaks || (results.labels && !cache.text);
      // In two factors, since either may be out of range where their product with a sum is not.
      const float half = relative ? 1 : std::exp2((term.peak - formula.beta * kLog2E) / 2);
      return fold_max(cache.values.width(), [&](int64_t c) {
        Floats x = load(term.sum + c) * half * (half * formula.alpha);
        if (formula.balance) x *= load(cache.balance.data() + c);
        store(term.sum + c, x);
        return abs(x);
      });
    }

    int64_t text_stride() const { return query_stride(cache.text->count); }

    // [n][text_stride()], padded with zeros, and valid until the next call.
    template <class ShortsServe>
    float* text_terms(const Query* queries, int n, ShortsServe shorts_serve) const {
      static thread_local MixedPanel panel;
      static thread_local Buffer<float> scratch;
      const Rows& text = *cache.text;
      const Run all{0, int(text.count)};
      float* terms = scratch.reserve(round_up(n, kLanes) * text_stride());
      panel.assign(queries, n, text, cache.winograd, true, shorts_serve);
      panel.visit([&](const auto& typed) {
        products_by_query(typed, text, all, formula.logit_scale, terms, nullptr, team);
      });
      for (float* own = terms; own < terms + n * text_stride(); own += text_stride()) {
        pad_tail(own, all.count, 0);
        if (cache.text_bias.data())
          add_scaled(own, cache.text_bias.data(), 1, cache.values.width());
      }
      return terms;
    }

    void add_text(const Query* queries, int n, const Softmax* terms, float* scales) const {
      const Rows& text = *cache.text;
      // The row's scale is not known yet, but it is at least that of any one class.
      const float* text_term = text_terms(queries, n, [&](int i, float step) {
        const float noise = worst_noise(queries[i], step, text), *sum = terms[i].sum;
        const auto serves = [&](float scale) {
          return shorts_serve_text(noise, formula.logit_scale, scale, tolerance);
        };
        if (serves(scales[i])) return true;
        const int64_t likely = std::max_element(sum, sum + text.count) - sum;
        const float product = dot(queries[i].row, text.row<float>(likely), text.width);
        const float bias = cache.text_bias.data() ? cache.text_bias[likely] : 0;
        return serves(std::abs(formula.logit_scale * product + bias) + std::abs(sum[likely]));
      });
      for (int i = 0; i < n; ++i, text_term += text_stride()) {
        float* logits = terms[i].sum;
        scales[i] = fold_max(cache.values.width(), [&](int64_t c) {
          const Floats own = load(text_term + c), cache_term = load(logits + c);
          store(logits + c, own + cache_term);
          return abs(own) + abs(cache_term);
        });
      }
    }

    // Writes row i's label and its target's place, and says whether they are beyond doubt.
    // Of equal logits, the lowest class comes first.
    bool rank(float* logits, bool valid, float scale, int i) const {
      const int64_t width = cache.values.width();
      bool sure = valid && all_finite(logits, width);
      add_scaled(logits, cache.excluded.data(), 1, width);
      const float best = largest(logits, width);
      const int64_t label = std::find(logits, logits + width, best) - logits;
      results.labels[first + i] = label < cache.values.classes ? label : 0;
      const float close = std::nextafter(best - results.margin * scale, -kInfinity);
      sure &= count_above(logits, width, close) == 1;
      if (results.places) {
        const int64_t target = results.targets[first + i];
        const float own = logits[target];
        results.places[first + i] =
            count_above(logits, width, own) + std::count(logits, logits + target, own);
        sure &= own != 0;  // it underflowed, so its place is unknown
      }
      return sure;
    }

    static int64_t count_above(const float* x, int64_t n, float threshold) {
      int64_t count = 0;
      for (int64_t i = 0; i < n; i += kLanes)
        count += count_lanes(greater(load(x + i), splat(threshold)));
      return count;
    }
  };
};

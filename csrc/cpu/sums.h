// sum[query] += weights[query] . rows: CQR's second product, and the product with dense values.
//
// Columns lie along the lanes. A tile is up to six queries by kSumVectors vectors or, for the
// scattered rows that one query attends to, that query by eight vectors.
#pragma once

#include "team.h"
#include "vectors.h"

struct Weights {
  const float* data;
  int64_t query_stride, row_stride;
};

template <int R, int N, class RowAt>
inline void sum_tile(RowAt row_at, int begin, int end, Weights weights, int column, float* sums,
                     int64_t stride) {
  Floats sum[R][N] = {};
  for (int j = begin; j < end; ++j) {
    const auto* row = row_at(j) + column;
    const float* weight = weights.data + j * weights.row_stride;
    Floats x[N];
    UNROLL for (int v = 0; v < N; ++v) x[v] = load(row + v * kLanes);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats w = splat(weight[r * weights.query_stride]);
      UNROLL for (int v = 0; v < N; ++v) sum[r][v] = fma(x[v], w, sum[r][v]);
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < N; ++v) {
      float* out = sums + r * stride + column + v * kLanes;
      store(out, load(out) + sum[r][v]);
    }
  }
}

// Covers columns from `column` to `last` with the widest tiles that fit.
template <int R, int N, class RowAt>
void sum_columns(RowAt row_at, int begin, int end, Weights weights, int column, int last,
                 float* sums, int64_t stride) {
  for (; column + N * kLanes <= last; column += N * kLanes)
    sum_tile<R, N>(row_at, begin, end, weights, column, sums, stride);
  if constexpr (N > 1)
    sum_columns<R, N / 2>(row_at, begin, end, weights, column, last, sums, stride);
}

// One query. row_at(j) gives row j.
template <class RowAt>
void add_rows(RowAt row_at, int count, const float* weights, int width, float* sum) {
  constexpr int kChunk = 32;
  for (int j = 0; j < count; j += kChunk)
    sum_columns<1, 8>(row_at, j, std::min(j + kChunk, count), {weights, 0, 1}, 0, width, sum, 0);
}

// Many queries, over all `count` rows of a matrix. Threads share out the columns.
inline void add_matrix(const float* matrix, int count, int width, Weights weights, int queries,
                       float* sums, int64_t stride, Team team) {
  constexpr int kStrip = kSumVectors * kLanes;
  const int chunk = queries < 6 ? 16 : 96;
  const auto row_at = [=](int j) { return matrix + int64_t(j) * width; };
  team = team.sized_for(int64_t(count) * width * queries);
  team.for_ranges(width, kStrip, [&](int first, int last) {
    for (int j = 0; j < count; j += chunk) {
      const int end = std::min(j + chunk, count);
      for (int column = first; column < last; column += kStrip) {
        const int stop = std::min(column + kStrip, last);
        for (int q = 0; q < queries;) {
          const Weights part{weights.data + q * weights.query_stride, weights.query_stride,
                             weights.row_stride};
          const auto tiles = [&](auto size) {
            sum_columns<size, kSumVectors>(row_at, j, end, part, column, stop, sums + q * stride,
                                           stride);
            q += size;
          };
          if (queries - q >= 6)
            tiles(std::integral_constant<int, 6>());
          else if (queries - q >= 2)
            tiles(std::integral_constant<int, 2>());
          else
            tiles(std::integral_constant<int, 1>());
        }
      }
    }
  });
}

// sum += unit * (weights . matrix[index]), all in shorts or all in bytes, where the weights are
// unsigned. Both lists are padded to a multiple of four.
template <class T, int N = kSumVectors * int(sizeof(T))>
void add_integer_rows(const T* matrix, int width, const int32_t* index, const T* weights, int count,
                      float unit, float* sum, int column = 0) {
  constexpr int kRows = 4 / sizeof(T), kStep = kRows * kLanes;
  for (; column + N * kStep <= width; column += N * kStep) {
    Ints total[N][kRows] = {};
    for (int j = 0; j < count; j += kRows) {
      const Ints weight = splat_word(weights + j);
      const T* row[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) row[r] =
          matrix + int64_t(index[j + r]) * width + column;
      UNROLL for (int v = 0; v < N; ++v) {
        Ints x[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) x[r] = load_words(row[r] + v * kStep);
        interleave(x);
        UNROLL for (int r = 0; r < kRows; ++r) total[v][r] =
            multiply_add<T>(total[v][r], weight, x[r]);
      }
    }
    UNROLL for (int v = 0; v < N; ++v) {
      Floats x[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) x[r] = to_floats(total[v][r]);
      restore_columns(x);
      UNROLL for (int r = 0; r < kRows; ++r) {
        float* out = sum + column + v * kStep + r * kLanes;
        store(out, fma(x[r], splat(unit), load(out)));
      }
    }
  }
  if constexpr (N > 1)
    add_integer_rows<T, N / 2>(matrix, width, index, weights, count, unit, sum, column);
}

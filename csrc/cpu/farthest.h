// Farthest-point sampling: each next point is the one farthest from all those chosen so far.
//
// Points are sorted along their widest axis and cut into runs. A run cannot change if the new
// point is farther along that axis than any of its points is from a chosen one, and most are.
#pragma once

#include <numeric>
#include <vector>

#include "buffer.h"
#include "vectors.h"

inline int widest_axis(const float* points, int64_t count) {
  float spans[3];
  for (int axis = 0; axis < 3; ++axis) {
    float low = kInfinity, high = -kInfinity;
    for (int64_t i = 0; i < count; ++i)
      low = std::min(low, points[3 * i + axis]), high = std::max(high, points[3 * i + axis]);
    spans[axis] = high - low;
  }
  return std::max_element(spans, spans + 3) - spans;
}

// Chooses `wanted` of `count` finite points [count, 3], starting from the first.
inline void farthest_points(const float* points, int count, int wanted, int64_t* chosen) {
  constexpr int kRun = 256;
  const int64_t n = round_up(count, kRun), axis = widest_axis(points, count);
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [=](int64_t a, int64_t b) {
    return points[3 * a + axis] < points[3 * b + axis];
  });
  Buffer<float> buffer;
  float *x = buffer.reserve(4 * n), *y = x + n, *z = y + n, *nearest = z + n;
  for (int64_t i = 0; i < n; ++i) {
    const float* point = points + 3 * order[std::min<int64_t>(i, count - 1)];
    x[i] = point[axis], y[i] = point[(axis + 1) % 3], z[i] = point[(axis + 2) % 3];
    nearest[i] = i < count ? kInfinity : -1;
  }
  std::vector<float> run_peaks(n / kRun, kInfinity);
  int64_t last = std::find(order.begin(), order.end(), 0) - order.begin();
  for (int step = 0; step < wanted; ++step) {
    chosen[step] = order[last];
    const float x0 = x[last], y0 = y[last], z0 = z[last];
    float farthest = -1;
    for (int64_t first = 0; first < n; first += kRun) {
      float& peak = run_peaks[first / kRun];
      if (square(std::max({x[first] - x0, x0 - x[first + kRun - 1], 0.f})) < peak) {
        peak = fold_max(kRun, [=](int64_t at) {
          const int64_t i = first + at;
          const Floats dx = load(x + i) - x0, dy = load(y + i) - y0, dz = load(z + i) - z0;
          const Floats least = min(dx * dx + dy * dy + dz * dz, load(nearest + i));
          store(nearest + i, least);
          return least;
        });
      }
      last = peak > farthest ? first : last;
      farthest = std::max(farthest, peak);
    }
    while (count_lanes(greater(splat(farthest), load(nearest + last))) == kLanes) last += kLanes;
    while (nearest[last] < farthest) ++last;
  }
}

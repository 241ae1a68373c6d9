// Farthest-point sampling: each next point is the one farthest from all those chosen so far.
#pragma once

#include "buffer.h"
#include "vectors.h"

// Chooses `wanted` of `count` points [count, 3], starting from the first. Of equals, the lowest
// wins.
inline void farthest_points(const float* points, int count, int wanted, int64_t* chosen) {
  const int64_t n = round_up(count, 2 * kLanes);
  Buffer<float> buffer;
  float *x = buffer.reserve(4 * n), *y = x + n, *z = y + n, *nearest = z + n;
  std::fill_n(x, 3 * n, 0.f);
  std::fill_n(nearest, n, -1.f);
  for (int64_t i = 0; i < count; ++i)
    x[i] = points[3 * i], y[i] = points[3 * i + 1], z[i] = points[3 * i + 2],
    nearest[i] = kInfinity;
  for (int64_t step = 0, last = 0; step < wanted; ++step) {
    chosen[step] = last;
    const float x0 = x[last], y0 = y[last], z0 = z[last];
    const float farthest = fold_max(n, [=](int64_t i) {
      const Floats dx = load(x + i) - x0, dy = load(y + i) - y0, dz = load(z + i) - z0;
      const Floats least = min(dx * dx + dy * dy + dz * dz, load(nearest + i));
      store(nearest + i, least);
      return least;
    });
    last = 0;
    while (count_lanes(greater(splat(farthest), load(nearest + last))) == kLanes) last += kLanes;
    while (nearest[last] < farthest) ++last;
  }
}

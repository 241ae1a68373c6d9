// The order of the K-means kernels, over any Device that can
//   allocate(bytes), upload(to, from, bytes), launch(kernel, blocks, problem, step) and read(int*).
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "kmeans_kernels.cuh"

// `p` has the fields down to settled_rows set. `starts` and `sizes` are in host memory.
template <class Device>
void run_kmeans(Device& device, Problem p, const int64_t* starts, const int64_t* sizes, int count,
                int iterations) {
  // A segment has a sum for each centre, so with many centres it needs to be longer.
  const int64_t segment_rows = std::max<int64_t>(1024, 16 * int64_t(p.k));
  std::vector<Class> classes;
  std::vector<Piece> tiles, segments;
  p.rows = 0;
  for (int c = 0; c < count; p.rows += sizes[c++]) {
    const auto cut = [&](std::vector<Piece>& pieces, int64_t length) {
      for (int64_t first = 0; first < sizes[c]; first += length)
        pieces.push_back({p.rows + first, int32_t(std::min(length, sizes[c] - first)), c});
      return int32_t((sizes[c] + length - 1) / length);
    };
    const int32_t first_tile = int32_t(tiles.size()), first_segment = int32_t(segments.size());
    classes.push_back({p.rows, sizes[c], starts[c], first_tile, cut(tiles, kTileRows),
                       first_segment, cut(segments, segment_rows)});
  }
  const int64_t centres = int64_t(count) * p.k, slots = int64_t(segments.size()) * p.k;
  const int64_t sum_blocks = slots * ((p.dim + kThreads - 1) / kThreads);
  if (p.trials > kGroup || p.rows > INT32_MAX || sum_blocks > INT32_MAX)
    throw std::length_error("K-means on a GPU takes under 2^31 rows and 3 million centres a class");

  const auto allocate = [&](auto*& pointer, int64_t n) {
    const int64_t bytes = std::max<int64_t>(n, 1) * sizeof(*pointer);
    pointer = static_cast<std::remove_reference_t<decltype(pointer)>>(device.allocate(bytes));
  };
  const auto upload = [&](auto*& pointer, const auto& values) {
    allocate(pointer, values.size());
    device.upload((void*)pointer, values.data(), values.size() * sizeof(*pointer));
  };
  upload(p.classes, classes);
  upload(p.tiles, tiles);
  upload(p.segments, segments);
  allocate(p.candidates, int64_t(count) * p.trials * p.dim);
  allocate(p.outcomes, p.trials * p.rows);
  allocate(p.tile_sums, int64_t(tiles.size()) * p.trials);
  allocate(p.best, count);
  allocate(p.distances, p.rows);
  allocate(p.members, p.rows);
  allocate(p.sizes, centres);
  allocate(p.moved, count);
  allocate(p.last, count);
  allocate(p.finished, 1);
  allocate(p.sums, slots * p.dim);

  device.launch(start, count, p, 0);
  for (int centre = 0; p.trials && centre < p.k; ++centre) {
    device.launch(try_candidates, tiles.size(), p, centre);
    device.launch(choose_centre, count, p, centre);
  }
  // Each class stops by itself. The host only looks now and then, to save idle launches.
  constexpr int kLookEvery = 8;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    if (iteration && iteration % kLookEvery == 0 && device.read(p.finished) == count) break;
    device.launch(assign, tiles.size(), p, iteration);
    device.launch(settle, count, p, iteration);
    device.launch(sum_segments, sum_blocks, p, iteration);
    device.launch(move_centres, centres, p, iteration);
  }
}

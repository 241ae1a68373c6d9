// Euclidean K-means inside each of many classes of unequal size, as plain SIMT kernels.
//
// Rows are cut into tiles of 32 for distances and into longer segments for sums, neither of which
// crosses a class, so a huge class spreads over many blocks. Every sum of floats runs in a fixed
// order, and the only atomics are on integers, so results repeat to the bit. Nothing here uses
// warp intrinsics, which lets the tests run this very source on a CPU.
#pragma once

#include <cstdint>

constexpr int kThreads = 128;
constexpr int kTileRows = 32;
constexpr int kGroup = 16;  // points whose distances a tile computes at once; also the most trials
constexpr int kRunning = 1 << 30;

// Some consecutive rows of one class.
struct Piece {
  int64_t first;  // among the rows of all the classes, one class after another
  int32_t count, owner;
};

struct Class {
  int64_t first, count;  // as in Piece
  int64_t start;         // where its rows begin in `order`
  int32_t first_tile, tiles, first_segment, segments;
};

struct Problem {
  const float* features;  // [S, dim]
  const float* scales;    // [S]: each row is multiplied by its scale
  const int64_t* order;   // row numbers, sorted by class
  const double* draws;    // [classes, k, trials], or [classes, k] starting rows if trials is 0
  float* centres;         // [classes, k, dim]
  int dim, k, trials, settled_rows;

  const Class* classes;
  const Piece *tiles, *segments;
  int64_t rows;
  float* candidates;  // [classes, trials, dim]
  float* outcomes;    // [trials, rows]: each row's least distance, were that trial a centre
  double* tile_sums;  // [tiles, trials], of the outcomes
  int32_t* best;      // [classes]: the trial that became the latest centre
  float* distances;   // [rows]
  int32_t* members;   // [rows]
  int32_t* sizes;     // [classes, k]
  int32_t* moved;     // [classes]
  int32_t* last;      // [classes]: its final iteration, or kRunning
  int32_t* finished;  // how many classes have one
  double* sums;       // [segments, k, dim]
};

__device__ inline int64_t feature_row(const Problem& p, const Class& own, int64_t row) {
  return p.order[own.start + row - own.first];
}

// The whole block copies the row at `place` in a class.
__device__ inline void copy_row(const Problem& p, const Class& own, int64_t place, float* out) {
  const int64_t row = feature_row(p, own, own.first + place);
  for (int d = threadIdx.x; d < p.dim; d += kThreads)
    out[d] = p.features[row * p.dim + d] * p.scales[row];
}

// The whole block fills out[point][row] with the squared distances from a tile's rows to `count`
// points, as sums of squared differences, which do not cancel. Ends on a barrier.
__device__ inline void tile_distances(const Problem& p, const Piece& tile, const float* points,
                                      int count, float (&out)[kGroup][kTileRows]) {
  constexpr int kDepth = 64, kEach = kGroup * kTileRows / kThreads;
  __shared__ float rows[kTileRows][kDepth + 1], centres[kGroup][kDepth];
  __shared__ int64_t sources[kTileRows];
  const int t = threadIdx.x, row = t % kTileRows, first = t / kTileRows * kEach;
  if (t < tile.count) sources[t] = feature_row(p, p.classes[tile.owner], tile.first + t);
  float sum[kEach] = {};
  for (int begin = 0; begin < p.dim; begin += kDepth) {
    __syncthreads();
    const int column = t % kDepth, d = begin + column;
    for (int r = t / kDepth; r < kTileRows; r += kThreads / kDepth) {
      const bool real = r < tile.count && d < p.dim;
      rows[r][column] = real ? p.features[sources[r] * p.dim + d] * p.scales[sources[r]] : 0;
      if (r < kGroup)
        centres[r][column] = r < count && d < p.dim ? points[int64_t(r) * p.dim + d] : 0;
    }
    __syncthreads();  // the tile is loaded
    if (first >= count) continue;
    for (int c = 0; c < kDepth; ++c) {
      for (int i = 0; i < kEach; ++i) {
        const float difference = rows[row][c] - centres[first + i][c];
        sum[i] += difference * difference;
      }
    }
  }
  for (int i = 0; i < kEach; ++i) out[first + i][row] = sum[i];
  __syncthreads();
}

// One block a class: clears its counters, and takes its starting rows or its first candidate.
__global__ void start(Problem p, int) {
  const int64_t c = blockIdx.x;
  const Class own = p.classes[c];
  if (threadIdx.x == 0) {
    p.moved[c] = 0;
    p.last[c] = kRunning;
    if (c == 0) *p.finished = 0;
  }
  for (int i = threadIdx.x; i < p.k; i += kThreads) p.sizes[c * p.k + i] = 0;
  if (p.trials) {
    const int64_t place = int64_t(p.draws[c * p.k * p.trials] * double(own.count));
    copy_row(p, own, place < own.count ? place : own.count - 1,
             p.candidates + c * p.trials * p.dim);
  } else {
    for (int64_t i = c * p.k; i < (c + 1) * p.k; ++i)
      copy_row(p, own, int64_t(p.draws[i]), p.centres + i * p.dim);
  }
}

// One block a tile: what each candidate for this centre would leave of its rows' distances.
__global__ void try_candidates(Problem p, int centre) {
  __shared__ float found[kGroup][kTileRows];
  const Piece tile = p.tiles[blockIdx.x];
  const int t = threadIdx.x, trials = centre ? p.trials : 1;
  tile_distances(p, tile, p.candidates + int64_t(tile.owner) * p.trials * p.dim, trials, found);
  if (t < tile.count) {
    float* outcomes = p.outcomes + tile.first + t;
    const float before = centre ? outcomes[p.best[tile.owner] * p.rows] : found[0][t];
    for (int i = 0; i < trials; ++i)
      outcomes[i * p.rows] = found[i][t] = found[i][t] < before ? found[i][t] : before;
  }
  __syncthreads();
  if (t < trials) {
    double sum = 0;
    for (int r = 0; r < tile.count; ++r) sum += found[t][r];
    p.tile_sums[int64_t(blockIdx.x) * p.trials + t] = sum;
  }
}

// One block a class: keeps the best candidate, and draws the next in proportion to the distances.
__global__ void choose_centre(Problem p, int centre) {
  __shared__ double totals[kGroup];
  __shared__ int64_t drawn[kGroup];
  const int64_t c = blockIdx.x;
  const Class own = p.classes[c];
  const int t = threadIdx.x, trials = centre ? p.trials : 1;
  const double* tile_sums = p.tile_sums + int64_t(own.first_tile) * p.trials;
  if (t < trials) {
    double total = 0;
    for (int64_t i = 0; i < own.tiles; ++i) total += tile_sums[i * p.trials + t];
    totals[t] = total;
  }
  __syncthreads();
  int best = 0;
  for (int i = 1; i < trials; ++i)
    if (totals[i] < totals[best]) best = i;
  if (t == 0) p.best[c] = best;
  // A thread reads here the very columns that it overwrites below.
  float* candidates = p.candidates + c * p.trials * p.dim;
  for (int d = t; d < p.dim; d += kThreads)
    p.centres[(c * p.k + centre) * p.dim + d] = candidates[best * p.dim + d];
  if (centre + 1 == p.k) return;

  if (t < p.trials) {
    double left = p.draws[(c * p.k + centre + 1) * p.trials + t] * totals[best];
    int64_t tile = 0;
    for (; tile + 1 < own.tiles && left >= tile_sums[tile * p.trials + best]; ++tile)
      left -= tile_sums[tile * p.trials + best];
    const float* outcomes = p.outcomes + best * p.rows + own.first;
    int64_t place = tile * kTileRows;
    for (; place + 1 < own.count && left >= outcomes[place]; ++place) left -= outcomes[place];
    drawn[t] = place;
  }
  __syncthreads();
  for (int i = 0; i < p.trials; ++i) copy_row(p, own, drawn[i], candidates + i * p.dim);
}

// One block a tile: each row joins its nearest centre; of equals, the first.
__global__ void assign(Problem p, int iteration) {
  __shared__ float found[kGroup][kTileRows];
  const Piece tile = p.tiles[blockIdx.x];
  if (iteration > p.last[tile.owner]) return;
  const int t = threadIdx.x;
  const int64_t first_centre = int64_t(tile.owner) * p.k;
  float least = 0;
  int nearest = -1;
  for (int first = 0; first < p.k; first += kGroup) {
    const int count = p.k - first < kGroup ? p.k - first : kGroup;
    tile_distances(p, tile, p.centres + (first_centre + first) * p.dim, count, found);
    for (int i = 0; t < tile.count && i < count; ++i)
      if (nearest < 0 || found[i][t] < least) least = found[i][t], nearest = first + i;
  }
  if (t >= tile.count) return;
  const int64_t row = tile.first + t;
  const int before = iteration ? p.members[row] : -1;
  p.distances[row] = least;
  if (nearest == before) return;
  p.members[row] = nearest;
  atomicAdd(p.moved + tile.owner, 1);
  atomicAdd(p.sizes + first_centre + nearest, 1);
  if (before >= 0) atomicAdd(p.sizes + first_centre + before, -1);
}

// One block a class: gives each empty cluster the farthest row that can be spared, and decides
// whether this iteration is the class's last.
__global__ void settle(Problem p, int iteration) {
  __shared__ int64_t farthest[kThreads];
  const int64_t c = blockIdx.x;
  const Class own = p.classes[c];
  if (iteration > p.last[c]) return;
  const int t = threadIdx.x;
  int32_t* sizes = p.sizes + c * p.k;
  const auto farther = [&](int64_t a, int64_t b) {
    if (a < 0 || b < 0) return a < 0 ? b : a;
    if (p.distances[a] == p.distances[b]) return a < b ? a : b;
    return p.distances[a] > p.distances[b] ? a : b;
  };
  bool reseeded = false;
  for (int empty = 0; empty < p.k; ++empty) {
    if (sizes[empty]) continue;
    int64_t far = -1;
    for (int64_t row = own.first + t; row < own.first + own.count; row += kThreads)
      if (p.distances[row] > 0 && sizes[p.members[row]] > 1) far = farther(far, row);
    farthest[t] = far;
    __syncthreads();
    if (t == 0) {
      for (int i = 1; i < kThreads; ++i) far = farther(far, farthest[i]);
      if (far >= 0) {
        --sizes[p.members[far]];
        ++sizes[p.members[far] = empty];
        reseeded = true;
      }
    }
    __syncthreads();
  }
  __syncthreads();  // every thread has read `last`
  if (t > 0) return;
  if (!reseeded && p.moved[c] <= own.count / p.settled_rows) {
    p.last[c] = iteration;
    atomicAdd(p.finished, 1);
  }
  p.moved[c] = 0;
}

// One block for each segment, centre and kThreads columns: the sum of that centre's rows.
__global__ void sum_segments(Problem p, int iteration) {
  __shared__ int64_t sources[kThreads];
  const int strips = (p.dim + kThreads - 1) / kThreads, t = threadIdx.x;
  const int64_t slot = blockIdx.x / strips;
  const int d = blockIdx.x % strips * kThreads + t, centre = int(slot % p.k);
  const Piece segment = p.segments[slot / p.k];
  if (iteration > p.last[segment.owner]) return;
  const Class own = p.classes[segment.owner];
  double sum = 0;
  for (int first = 0; first < segment.count; first += kThreads) {
    const int64_t row = segment.first + first + t;
    const bool member = first + t < segment.count && p.members[row] == centre;
    sources[t] = member ? feature_row(p, own, row) : -1;
    __syncthreads();
    for (int i = 0; d < p.dim && i < kThreads; ++i)
      if (sources[i] >= 0) sum += p.features[sources[i] * p.dim + d] * p.scales[sources[i]];
    __syncthreads();
  }
  if (d < p.dim) p.sums[slot * p.dim + d] = sum;
}

// One block a centre: it moves to the mean of its rows, if it has any.
__global__ void move_centres(Problem p, int iteration) {
  const int64_t centre = blockIdx.x, c = centre / p.k;
  if (iteration > p.last[c] || p.sizes[centre] == 0) return;
  const Class own = p.classes[c];
  for (int d = threadIdx.x; d < p.dim; d += kThreads) {
    double sum = 0;
    for (int64_t s = own.first_segment; s < own.first_segment + own.segments; ++s)
      sum += p.sums[(s * p.k + centre % p.k) * p.dim + d];
    p.centres[centre * p.dim + d] = float(sum / p.sizes[centre]);
  }
}

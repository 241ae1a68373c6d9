// A matrix of keys or text rows, packed for products with queries.
//
// With m near the mean key,  q.k = (q - m).(k - m) + m.(k - m) + q.m.  Only the first term is
// rounded: k - m is held as step * integers, once in 15 bits and once in 7, row after row. The
// second term is a bias per row, and the third a shift per query.
#pragma once

#include <vector>

#include "buffer.h"
#include "team.h"
#include "vectors.h"

// Byte products need one unsigned side, so queries are raised by these. See products.h.
constexpr int kPlainRaise = 64, kWinogradRaise = 128;

// The most steps that a row of shorts is long, so that products stay under 2^31.
constexpr float kShortLength = 46200;

// Rounds a row to integers and returns their step. One bit is left free, for the sums of
// Winograd's form.
template <class T>
float encode(const float* row, int width, float length, float widen, T* out) {
  const float peak = fold_max(width, [&](int64_t i) { return abs(load(row + i)); });
  const float least = kIsByte<T> ? peak / 63 : std::max(peak / 16383, length / kShortLength);
  const float step = std::max(least * widen, 1e-30f), inverse = 1 / step;
  for (int i = 0; i < width; i += kLanes) store(out + i, round_to_ints(load(row + i) * inverse));
  return step;
}

// The sum over i of (row[i + half] + raise) * row[i]: what Winograd's form adds to a product.
template <class T>
uint32_t cross_term(const T* row, int half, int raise) {
  uint32_t sum = 0;
  for (int i = 0; i < half; ++i) sum += uint32_t(int16_t(row[i + half] + raise) * int16_t(row[i]));
  return sum;
}

// The standard deviation that rounding both sides gives a product.
inline float rounding_noise(float step_a, float length_a, float step_b, float length_b) {
  return std::sqrt((square(step_a * length_b) + square(step_b * length_a)) / 12);
}

template <class T>
struct Code {
  Buffer<T> data;
  Buffer<float> step;
  Buffer<uint32_t> plain_excess, winograd_excess;  // what each form adds to a row's products
  Buffer<T> peak;                                  // each row's largest magnitude
  float max_step = 0, rms_step = 0;
  int max_entry = 0;

  void reserve(int64_t count, int width) {
    data.reserve(count * width);
    step.reserve(count);
    peak.reserve(count);
    plain_excess.reserve(count);
    winograd_excess.reserve(count);
  }

  void set(int64_t j, const float* centred, int width, float length) {
    // Each row gets a slightly different step, so that the errors of equal keys average out.
    const float jitter = float(uint32_t(j) * 0x9e3779b9u >> 8) * 0x1p-24f;
    T* row = data.data() + j * width;
    step[j] = encode(centred, width, length, 1 + jitter * (kIsByte<T> ? 0.12f : 0.02f), row);
    T most = 0;
    for (int i = 0; i < width; ++i) most = std::max<T>(most, std::abs(row[i]));
    peak[j] = most;
    int32_t first = 0, second = 0;
    if constexpr (kIsByte<T>)
      for (int i = 0; i < width / 2; ++i) first += row[i], second += row[i + width / 2];
    plain_excess[j] = kPlainRaise * (first + second);
    winograd_excess[j] = cross_term(row, width / 2, 0) + kWinogradRaise * second;
  }

  void summarize(int64_t count) {
    double squares = 0;
    max_step = 0;
    max_entry = std::max<int>(1, *std::max_element(peak.data(), peak.data() + count));
    for (int64_t j = 0; j < count; ++j) {
      max_step = std::max(max_step, step[j]);
      squares += double(step[j]) * step[j];
    }
    rms_step = float(std::sqrt(squares / count));
  }
};

class Rows {
 public:
  int64_t count = 0;
  int width = 0;
  const float* exact = nullptr;  // [count, width]

  bool has_shorts = false, has_bytes = false;
  Code<int16_t> shorts;
  Code<int8_t> bytes;
  Buffer<float> centre, bias;
  Buffer<float> winograd_excess;         // of the float rows
  float max_radius = 0, rms_radius = 0;  // of rows about the centre
  float min_length = 0, max_length = 0;  // of the rows themselves
  float bias_range = 0;
  float alignment = 1;  // mean squared cosine of centred rows: 1 / their effective rank

  // Borrows `source` if its rows need no padding.
  void assign(const float* source, int64_t rows, int dim, Team team) {
    count = rows;
    width = padded_width(dim);
    exact = source;
    has_shorts = has_bytes = false;
    if (width == dim) return;
    float* copy = padded_.reserve(count * width);
    team.sized_for(count * width).for_ranges(count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j)
        copy_padded(source + j * dim, dim, copy + j * width, width);
    });
    exact = copy;
  }

  // Adds the integer copies, about `origin` or else about the rows' own mean.
  void pack(const float* origin, bool with_bytes, Team team) {
    centre.reserve(width);
    origin ? copy_padded(origin, width, centre.data(), width) : find_centre();
    bias.reserve(count);
    winograd_excess.reserve(count);
    shorts.reserve(count, width);
    if (with_bytes) bytes.reserve(count, width);
    std::vector<float> radii(count), lengths(count);
    team.sized_for(8 * count * width).for_ranges(count, 1, [&](int64_t begin, int64_t end) {
      static thread_local Buffer<float> scratch;
      float* centred = scratch.reserve(width);
      for (int64_t j = begin; j < end; ++j) {
        subtract(row<float>(j), centre.data(), centred, width);
        lengths[j] = std::sqrt(dot(row<float>(j), row<float>(j), width));
        radii[j] = std::sqrt(dot(centred, centred, width));
        bias[j] = dot(centred, centre.data(), width);
        winograd_excess[j] = dot(row<float>(j), row<float>(j) + width / 2, width / 2);
        shorts.set(j, centred, width, radii[j]);
        if (with_bytes) bytes.set(j, centred, width, radii[j]);
      }
    });
    // Rows that are not finite, or are of extreme length, are left to the float kernels.
    has_shorts = summarize(radii, lengths);
    has_bytes = has_shorts && with_bytes;
    if (has_shorts) shorts.summarize(count);
    if (has_bytes) bytes.summarize(count), measure_alignment(radii);
  }

  template <class T>
  const Code<T>& code() const {
    if constexpr (kIsByte<T>)
      return bytes;
    else
      return shorts;
  }

  template <class T>
  const T* row(int64_t j) const {
    if constexpr (kIsFloat<T>)
      return exact + j * width;
    else
      return code<T>().data.data() + j * width;
  }

 private:
  static constexpr int64_t kSample = 512;
  Buffer<float> padded_;

  // Any centre is exact algebra, so the mean of a sample will do. A little noise on it keeps
  // equal entries, as binary or sparse rows have, from all rounding the same way.
  void find_centre() {
    const int64_t n = std::min(count, kSample);
    float* mean = centre.data();
    std::fill_n(mean, width, 0.f);
    for (int64_t i = 0; i < n; ++i) add_scaled(mean, row<float>(i * count / n), 1.f / n, width);
    std::vector<float> centred(width);
    float variance = 0;
    for (int64_t i = 0; i < n; i += 8) {
      subtract(row<float>(i * count / n), mean, centred.data(), width);
      variance += dot(centred.data(), centred.data(), width) / ceil_div(n, 8);
    }
    const float spread = 0.1f * std::sqrt(variance / width);
    for (int d = 0; d < width; d += kLanes)
      store(mean + d, load(mean + d) + (dither(lane_numbers() + d) - 0.5f) * spread);
  }

  bool summarize(const std::vector<float>& radii, const std::vector<float>& lengths) {
    double squares = 0;
    for (float radius : radii) squares += double(radius) * radius;
    rms_radius = float(std::sqrt(squares / count));
    max_radius = *std::max_element(radii.begin(), radii.end());
    const auto [shortest, longest] = std::minmax_element(lengths.begin(), lengths.end());
    const auto [lowest, highest] = std::minmax_element(bias.data(), bias.data() + count);
    min_length = *shortest, max_length = *longest;
    bias_range = *highest - *lowest;
    return std::isfinite(squares) && *longest > 1e-6f && *longest < 1e6f;
  }

  void measure_alignment(const std::vector<float>& radii) {
    std::vector<float> centred(width);
    const int64_t pairs = std::min(count * count, kSample / 2);
    double products = 0, bounds = 0;
    for (int64_t i = 0; i < pairs; ++i) {
      const int64_t a = i * count / pairs, b = (uint64_t(i) * 0x9e3779b97f4a7c15u >> 24) % count;
      subtract(row<float>(a), centre.data(), centred.data(), width);
      products += square(dot(centred.data(), row<float>(b), width) - bias[a]);
      bounds += square(radii[a] * radii[b]);
    }
    alignment = bounds > 0 ? float(products / bounds) : 1;
  }
};

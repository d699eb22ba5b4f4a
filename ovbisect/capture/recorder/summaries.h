// A few figures of each tensor, and the ranges that they have been in. `python_recorder/summaries.py` is its twin.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <limits>
#include <set>

#include "tensors.h"

// The extremes are those of all the values. The mean and the spread are those of about this many.
constexpr size_t SAMPLED_VALUES = 512;
// A figure of zero has no logarithm, so it gets a level below all others.
constexpr int LEVEL_OF_ZERO = -5000, MOST_LEVELS_APART = 100;

struct Summary {
    size_t count = 0;
    bool has_nan = false, has_inf = false;
    // Of the finite values.
    double low = 0, high = 0, mean = 0, spread = 0;

    double magnitude() const { return std::max(std::abs(low), std::abs(high)); }

    // Each figure, rounded so coarsely that like tensors have the same.
    std::array<int, 7> levels() const {
        const double scale = magnitude();
        const auto in_octaves = [](double value, int steps) {
            return value > 0 && std::isfinite(value) ? static_cast<int>(std::floor(steps * std::log2(value))) : LEVEL_OF_ZERO;
        };
        const auto in_quarters = [&](double value) {
            return scale > 0 && std::isfinite(value) ? static_cast<int>(std::floor(4 * (value / scale) + 0.5)) : 0;
        };
        return {MOST_LEVELS_APART * (has_nan ? 2 : has_inf),
                in_octaves(count, 1),
                in_octaves(scale, 4),
                in_octaves(spread, 2),
                in_quarters(low),
                in_quarters(high),
                in_quarters(mean)};
    }

    // How far apart two tensors seem, from 0 to a few.
    double distance_to(const Summary& other) const {
        if (count != other.count || has_nan != other.has_nan || has_inf != other.has_inf) return 2;
        const double apart = std::max({std::abs(low - other.low), std::abs(high - other.high), std::abs(mean - other.mean),
                                       std::abs(spread - other.spread)});
        return apart > 0 && std::isfinite(apart) ? apart / std::max(magnitude(), other.magnitude()) : 0;
    }
};

namespace summaries {

// Integers in the order of the floats that they stand for, with NaN at both ends. Doing it twice undoes it.
template <typename Bits>
Bits in_order(Bits bits) {
    return bits ^ ((bits >> (8 * sizeof bits - 1)) & std::numeric_limits<Bits>::max());
}

template <typename Value, typename Bits>
Value reinterpreted(Bits bits) {
    Value value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

inline double from_f16(int16_t bits) {
    const int exponent = (bits >> 10) & 31, fraction = bits & 1023;
    double size = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits < 0 ? -size : size;
}

template <typename Bits, bool IS_FLOAT, typename Decode>
Summary of(std::string_view bytes, Decode decode) {
    Summary found;
    found.count = bytes.size() / sizeof(Bits);
    if (!found.count) return found;
    const auto bits_at = [&](size_t at) {
        Bits bits;
        std::memcpy(&bits, bytes.data() + at * sizeof bits, sizeof bits);
        return bits;
    };
    // A loop over integers is vectorised, and one over floats is not.
    const auto key_of = [](Bits bits) { return IS_FLOAT ? in_order(bits) : bits; };
    Bits least = key_of(bits_at(0)), most = least;
    for (size_t at = 0; at < found.count; ++at) {
        const Bits key = key_of(bits_at(at));
        least = key < least ? key : least;
        most = key > most ? key : most;
    }
    found.low = decode(key_of(least));
    found.high = decode(key_of(most));
    found.has_nan = std::isnan(found.low) || std::isnan(found.high);
    found.has_inf = !found.has_nan && (std::isinf(found.low) || std::isinf(found.high));

    std::vector<double> sample;
    sample.reserve(std::min(found.count, 2 * SAMPLED_VALUES));
    // A step that 2 and 3 don't divide meets every channel of a picture.
    const size_t step = found.count / SAMPLED_VALUES / 6 * 6 + 1;
    for (size_t at = 0; at < found.count; at += step) {
        if (const double value = decode(bits_at(at)); std::isfinite(value)) sample.push_back(value);
    }
    if (found.has_nan || found.has_inf) {
        found.low = sample.empty() ? 0 : *std::min_element(sample.begin(), sample.end());
        found.high = sample.empty() ? 0 : *std::max_element(sample.begin(), sample.end());
    }
    if (sample.empty()) return found;
    // Taken from one of the values, the sums of a constant tensor are exactly zero.
    double sum = 0, squares = 0;
    for (const double value : sample) sum += value - sample[0], squares += (value - sample[0]) * (value - sample[0]);
    const double shift = sum / sample.size();
    found.mean = sample[0] + shift;
    found.spread = std::sqrt(std::max(squares / sample.size() - shift * shift, 0.0));
    return found;
}

template <typename Bits>
Summary of_integers(std::string_view bytes) {
    return of<Bits, false>(bytes, [](Bits bits) { return static_cast<double>(bits); });
}

}  // namespace summaries

// The types that are not named here are read as bytes.
inline Summary summary_of(const Tensor& tensor) {
    using namespace summaries;
    const std::string& type = tensor.type;
    const std::string_view bytes = tensor.bytes;
    if (type == "f32") return of<int32_t, true>(bytes, [](int32_t bits) { return reinterpreted<float>(bits); });
    if (type == "f64") return of<int64_t, true>(bytes, [](int64_t bits) { return reinterpreted<double>(bits); });
    if (type == "f16") return of<int16_t, true>(bytes, from_f16);
    if (type == "bf16") return of<int16_t, true>(bytes, [](uint32_t bits) { return reinterpreted<float>(bits << 16); });
    if (type == "i64") return of_integers<int64_t>(bytes);
    if (type == "u64") return of_integers<uint64_t>(bytes);
    if (type == "i32") return of_integers<int32_t>(bytes);
    if (type == "u32") return of_integers<uint32_t>(bytes);
    if (type == "i16") return of_integers<int16_t>(bytes);
    if (type == "u16") return of_integers<uint16_t>(bytes);
    if (type == "i8") return of_integers<int8_t>(bytes);
    return of_integers<uint8_t>(bytes);
}

// The levels that each figure of each tensor of a model has had.
class Ranges {
  public:
    // Takes these in, and returns how many levels the most unusual figure lies from any that it had before.
    int add(const std::vector<Summary>& tensors) {
        int furthest = 0;
        size_t place = 0;
        for (const Summary& tensor : tensors) {
            for (const int level : tensor.levels()) {
                if (place == seen_.size()) seen_.emplace_back();
                std::set<int>& seen = seen_[place++];
                const auto [entry, is_new] = seen.insert(level);
                if (!is_new || seen.size() == 1) continue;
                const int below = entry == seen.begin() ? INT_MAX : level - *std::prev(entry);
                const int above = std::next(entry) == seen.end() ? INT_MAX : *std::next(entry) - level;
                furthest = std::max(furthest, std::min({below, above, MOST_LEVELS_APART}));
            }
        }
        return furthest;
    }

  private:
    std::vector<std::set<int>> seen_;
};

#include "placement/sparse_choice.h"

#include <cmath>

namespace overspill {
namespace {

std::size_t bytes_with_use(const Workload& workload, Use use) {
  std::size_t total = 0;
  for (const auto& needs : workload.parameters) total += needs.use == use ? needs.weight_bytes : 0;
  return total;
}

}  // namespace

double SparseChoice::dense_bytes() const {
  return static_cast<double>(saturating_sub(
      bytes_with_use(workload, Use::kEveryToken) + bytes_with_use(workload, Use::kPacked),
      room_bytes));
}

double SparseChoice::streamed_bytes() const {
  return static_cast<double>(
      saturating_sub(bytes_with_use(workload, Use::kEveryToken), room_bytes));
}

double SparseChoice::missed_records() const {
  const std::size_t cache_bytes =
      saturating_sub(room_bytes, bytes_with_use(workload, Use::kEveryToken));
  const auto records = static_cast<double>(workload.records);
  const double cached_fraction =
      static_cast<double>(cache_bytes) / static_cast<double>(workload.record_bytes) / records;
  // A token misses what it would add to the longest window that the cache holds.
  double missed_fraction = window_fractions.empty() ? 1 : window_fractions.front();
  for (std::size_t i = 1; i < window_fractions.size() && window_fractions[i - 1] <= cached_fraction;
       ++i) {
    missed_fraction =
        std::ldexp(window_fractions[i] - window_fractions[i - 1], 1 - static_cast<int>(i));
  }
  return missed_fraction * records;
}

bool SparseChoice::favours_records(double bytes_per_second, double records_per_second) const {
  return streamed_bytes() / bytes_per_second + missed_records() / records_per_second <
         dense_bytes() / bytes_per_second;
}

}  // namespace overspill

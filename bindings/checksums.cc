#include <nanobind/ndarray.h>

#include <span>

#include "base/checksum.h"
#include "bindings.h"

namespace overspill::bindings {
namespace {

template <std::size_t kDimensions>
using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

std::uint32_t checksum_of_bytes(const Bytes<1>& bytes, std::uint32_t earlier) {
  return checksum(std::as_bytes(std::span(bytes.data(), bytes.size())), earlier);
}

std::vector<std::uint32_t> checksums_of_rows(const Bytes<2>& rows) {
  const auto bytes = std::as_bytes(std::span(rows.data(), rows.size()));
  std::vector<std::uint32_t> sums(rows.shape(0));
  for (std::size_t row = 0; row < sums.size(); ++row) {
    sums[row] = checksum(bytes.subspan(row * rows.shape(1), rows.shape(1)));
  }
  return sums;
}

}  // namespace

void bind_checksums(nb::module_& module) {
  module.def("checksum", checksum_of_bytes, NoGil());
  module.def("row_checksums", checksums_of_rows, NoGil());
}

}  // namespace overspill::bindings

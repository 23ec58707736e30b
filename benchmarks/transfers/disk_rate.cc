// Writes and reads weights whose home is the disk, as a model's layers would. Prints the rates as
// JSON, for disk.py. Usage: disk_rate FOLDER MEBIBYTES

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "engine/model.h"
#include "trace/recorder.h"

namespace overspill {
namespace {

constexpr std::size_t kTensorBytes = 32 * kMiB;

void measure(const std::string& folder, std::size_t tensors) {
  const Pool pool({{.ram_bytes = 160 * kMiB, .disk_folders = {folder}}});
  ModelOptions options;
  for (ParameterId id = 0; id < tensors; ++id) options.blocks.push_back({id});
  Model model(pool, std::vector<ParameterSpec>(tensors, {"w", kTensorBytes / 4}), options);
  std::vector<std::uint32_t> values(kTensorBytes / 4);
  std::ranges::generate(values, std::mt19937(0));
  for (ParameterId id = 0; id < tensors; ++id) model.weights().write(id, {values.data()}, 0);

  // Gradients are written whole without being read first.
  const auto write_all = [&] {
    for (ParameterId id = 0; id < tensors; ++id) {
      model.gradients().clear(id);
      model.gradients().accumulate(id, values.data(), 0);
    }
  };
  const auto read_all = [&] {
    for (std::size_t block = 0; block < tensors; ++block) model.weights().fetch_block(block, {});
  };
  const auto rate = [&](const auto& pass, const char* counter) {
    pass();
    model.pool().synchronize();
    const std::uint64_t before = model.report().moved_bytes[counter];
    const double start = now_seconds();
    pass();
    model.pool().synchronize();
    const double seconds = now_seconds() - start;
    return static_cast<double>(model.report().moved_bytes[counter] - before) / seconds;
  };

  std::vector<ParameterId> ids(tensors);
  std::iota(ids.begin(), ids.end(), 0);
  model.gradients().prepare(ids);
  const double write = rate(write_all, "disk_written");
  const double read = rate(read_all, "disk_read");
  std::printf(R"({"read": %.0f, "write": %.0f, "direct": "%s"})", read, write,
              model.report().features["direct_io"].c_str());
}

}  // namespace
}  // namespace overspill

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::fputs("usage: disk_rate FOLDER MEBIBYTES\n", stderr);
    return 2;
  }
  overspill::measure(argv[1], std::stoul(argv[2]) * overspill::kMiB / overspill::kTensorBytes);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

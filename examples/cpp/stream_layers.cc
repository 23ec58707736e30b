// Runs 32 MiB of layers from a file in 8 MiB of memory: wait, prefetch the next, compute.

#include <overspill/tensor_store.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

namespace {

using overspill::TensorStore;

constexpr std::size_t kLayers = 32;
constexpr std::size_t kWidth = 512;
constexpr std::size_t kElements = kWidth * kWidth;
constexpr std::size_t kBudgetBytes = 8 << 20;

// Layer n is a matrix that rotates a vector by n places, so the answer is known.
std::vector<TensorStore::Layer> write_layers(const std::string& path) {
  std::ofstream file(path, std::ios::binary);
  std::vector<TensorStore::Layer> layers;
  for (std::size_t n = 0; n < kLayers; ++n) {
    std::vector<float> matrix(kElements);
    for (std::size_t row = 0; row < kWidth; ++row) matrix[row * kWidth + (row + n) % kWidth] = 1;
    file.write(reinterpret_cast<const char*>(matrix.data()), kElements * sizeof(float));
    layers.push_back({{.name = "layer." + std::to_string(n),
                       .elements = kElements,
                       .source = {{path, n * kElements * sizeof(float), kElements}}}});
  }
  return layers;
}

std::vector<float> multiply(const float* matrix, const std::vector<float>& x) {
  std::vector<float> y(kWidth);
  for (std::size_t row = 0; row < kWidth; ++row) {
    y[row] = std::inner_product(x.begin(), x.end(), matrix + row * kWidth, 0.0F);
  }
  return y;
}

bool run(const std::string& path) {
  TensorStore store(write_layers(path), {.ram_bytes = kBudgetBytes});
  std::vector<float> x(kWidth);
  std::iota(x.begin(), x.end(), 0.0F);
  std::vector<float> expected = x;
  std::ranges::rotate(expected, expected.begin() + kLayers * (kLayers - 1) / 2 % kWidth);

  for (std::size_t n = 0; n < kLayers; ++n) {
    const TensorStore::Lease layer = store.wait(n);
    if (n + 1 < kLayers) store.prefetch(n + 1);
    x = multiply(static_cast<const float*>(layer[0].get()), x);
  }

  const overspill::Report report = store.report();
  const std::size_t peak_bytes = report.peak_bytes.at("ram");
  std::printf("The result is %s, and the store held at most %zu KiB.\n",
              x == expected ? "right" : "wrong", peak_bytes >> 10);
  for (const std::string& advice : report.advice) std::puts(advice.c_str());
  return x == expected && peak_bytes <= kBudgetBytes;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: stream_layers FILE_TO_WRITE\n", stderr);
    return 2;
  }
  try {
    return run(argv[1]) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

// Python's tests compare each format with its oracle. These hold the processors to one another.

#include "kernels/encoded.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <random>

#include "fakes.h"
#include "gpu_threads.h"
#include "overspill/error.h"

namespace overspill::encoded_test {
namespace {

using Bytes = std::vector<std::uint8_t>;

// Random bytes, but for those that would make a value huge or not a number.
Bytes random_stack(const MatrixForm& form, std::size_t matrices, std::mt19937& random) {
  Bytes bytes(matrices * form.bytes());
  for (auto& byte : bytes) byte = random();
  Workers threads("test", 1);
  std::vector<float> values(matrices * form.rows() * form.columns());
  const auto is_tame = [](float value) { return std::abs(value) < 1e30F; };
  decode(select_cpu_kernels(), threads,
         {form, bytes.data(), 0, matrices * form.rows(), values.data()});
  if (std::ranges::all_of(values, is_tame)) return bytes;
  for (auto& byte : bytes) byte = (byte & 0x70) == 0x70 ? byte & 0x9f : byte & 0xbf;
  return bytes;
}

Bytes decoded(const CpuKernels* kernels, RowsToDecode rows) {
  Bytes outputs((rows.stop - rows.first) * rows.form.columns() * size_of(rows.dtype));
  rows.outputs = outputs.data();
  Workers threads("test", 2);
  kernels != nullptr ? decode(*kernels, threads, rows) : decode_as_a_gpu(launches_for(rows));
  return outputs;
}

std::vector<float> multiplied(const CpuKernels* kernels, MatrixProducts products) {
  std::vector<float> outputs(products.matrices.size() * products.form.rows());
  products.outputs = outputs.data();
  Workers threads("test", 2);
  kernels != nullptr ? multiply(*kernels, threads, products)
                     : multiply_as_a_gpu(launches_for(products));
  return outputs;
}

std::vector<float> floats_in(const Bytes& bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// With the sum of its terms' magnitudes.
std::pair<double, double> exact_product(const float* row, const float* inputs,
                                        std::size_t columns) {
  double sum = 0;
  double magnitude = 1e-35;
  for (std::size_t column = 0; column < columns; ++column) {
    sum += double{row[column]} * inputs[column];
    magnitude += std::abs(double{row[column]} * inputs[column]);
  }
  return {sum, magnitude};
}

// Null stands for the GPU's code.
std::vector<const CpuKernels*> processors() {
  auto all = supported_cpu_kernels();
  all.push_back(nullptr);
  return all;
}

std::vector<MatrixForm> forms_to_try() {
  std::vector<MatrixForm> forms;
  for (const Encoding& encoding : encodings()) {
    for (const std::size_t groups : {1, 2, 9, 77, 128}) {
      forms.push_back({{{&encoding, 3}}, groups * encoding.group_values, {}});
    }
    // The second band starts at an odd address.
    forms.push_back({{{find_encoding("MXFP4"), 3}, {&encoding, 3}}, 256, {2, 3}});
  }
  forms.push_back({{{find_encoding("MXFP4"), 1}, {find_encoding("F32"), 1}}, 32, {2, 1}});
  return forms;
}

TEST(Encoded, DecodesToTheSameBitsOnEveryProcessor) {
  std::mt19937 random(0);
  for (const MatrixForm& form : forms_to_try()) {
    const Bytes stack = random_stack(form, 3, random);
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      const RowsToDecode rows{form, stack.data(), form.rows(), 3 * form.rows(), nullptr, dtype};
      const Bytes expected = decoded(&select_cpu_kernels(), rows);
      for (const CpuKernels* kernels : processors()) {
        EXPECT_EQ(decoded(kernels, rows), expected) << form.bands().back().encoding->name;
      }
    }
  }
}

TEST(Encoded, ProductsAreThoseOfTheDecodedValuesAndTheSameWhereverTheyAreFused) {
  std::mt19937 random(1);
  for (const MatrixForm& form : forms_to_try()) {
    const std::size_t columns = form.columns();
    const Bytes stack = random_stack(form, 2, random);
    const auto values =
        floats_in(decoded(&select_cpu_kernels(), {form, stack.data(), 0, 2 * form.rows()}));
    const std::array<std::size_t, 3> chosen{1, 1, 0};
    std::vector<const void*> matrices;
    matrices.reserve(chosen.size());
    for (const std::size_t index : chosen) matrices.push_back(&stack[index * form.bytes()]);
    std::vector<float> inputs(chosen.size() * columns);
    for (float& input : inputs) input = std::normal_distribution<float>()(random);

    const MatrixProducts products{form, matrices, inputs.data()};
    const auto on_gpu = multiplied(nullptr, products);
    for (const CpuKernels* kernels : supported_cpu_kernels()) {
      const auto outputs = multiplied(kernels, products);
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        const std::size_t vector = i / form.rows();
        const float* row = &values[(chosen.at(vector) * form.rows() + i % form.rows()) * columns];
        const auto [sum, magnitude] = exact_product(row, &inputs[vector * columns], columns);
        EXPECT_NEAR(outputs[i], sum, 2e-6 * magnitude) << form.bands().back().encoding->name;
      }
      if (kernels->name != std::string("baseline")) {
        EXPECT_EQ(outputs, on_gpu) << kernels->name;
      }
    }
  }
}

TEST(Encoded, AWeaveTransposesEachGridOfRows) {
  const std::array<float, 12> stored{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const MatrixForm form({{find_encoding("F32"), 4}, {find_encoding("F32"), 8}}, 1, {3, 2});
  for (const CpuKernels* kernels : processors()) {
    EXPECT_THAT(floats_in(decoded(kernels, {form, stored.data(), 0, 12})),
                testing::ElementsAre(0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11));
    EXPECT_THAT(floats_in(decoded(kernels, {form, stored.data(), 6, 12})),
                testing::ElementsAre(6, 8, 10, 7, 9, 11));
  }
  EXPECT_THAT([&] { bands_of({form, stored.data(), 3, 6}); }, throws<Error>("6 at a time"));
}

TEST(Encoded, ProductsTakeAMatrixNarrowerThanTheirVectors) {
  const std::array<std::uint16_t, 4> one_to_four{0x3f80, 0x4000, 0x4040, 0x4080};
  const std::array<const void*, 1> matrices{one_to_four.data()};
  const std::array<float, 2> inputs{1001, 0.5};
  EXPECT_THAT(
      multiplied(&select_cpu_kernels(), {{DType::kBFloat16, 2, 2}, matrices, inputs.data()}),
      testing::ElementsAre(1002, 3005));
}

TEST(Encoded, AFormThatMakesNoSenseIsRefused) {
  const auto making = [](std::size_t rows, std::size_t columns, MatrixForm::Weave weave) {
    return [=] { return MatrixForm({{find_encoding("Q4_K"), rows}}, columns, weave).bytes(); };
  };
  EXPECT_EQ(making(4, 512, {2, 2})(), 8U * 144);
  EXPECT_THAT(making(4, 576, {}), throws<FormatError>("576 values cannot be Q4_K"));
  EXPECT_THAT(making(4, 256, {3, 1}), throws<FormatError>("grids of 3 by 1"));
  EXPECT_THAT(making(4, 256, {0, 1}), throws<FormatError>("grids of 0 by 1"));
  EXPECT_THAT(making(SIZE_MAX, 256, {}), throws<FormatError>("at most"));
}

}  // namespace
}  // namespace overspill::encoded_test

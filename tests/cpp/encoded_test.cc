// Python's tests compare each format with its oracle. These hold the processors to one another.

#include "kernels/encoded.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <future>
#include <map>
#include <numeric>
#include <random>
#include <tuple>

#include "base/bytes.h"
#include "fakes.h"
#include "gpu_threads.h"
#include "kernels/row_products.h"
#include "overspill/error.h"

namespace overspill::encoded_test {
namespace {

using Bytes = std::vector<std::uint8_t>;

// Random bytes, but for those that would make a value huge or not a number.
Bytes random_stack(const MatrixForm& form, std::size_t matrices, std::mt19937& random) {
  Bytes bytes;
  bytes.reserve(round_up(matrices * form.bytes(), 4));  // A GPU reads whole aligned words.
  bytes.resize(matrices * form.bytes());
  for (auto& byte : bytes) byte = random();
  for (std::size_t start = 0; start < bytes.size(); start += form.bytes()) {
    for (const MatrixForm::Band& band : form.bands()) {
      if (band.encoding->layout == nullptr) continue;
      // A scaled format may multiply or divide its scales, so they are all near 1.
      std::generate_n(&bytes[start + band.offset + band.rows * band.row_bytes],
                      std::reduce(band.plane_bytes.begin(), band.plane_bytes.end()),
                      [&] { return 0x3c + random() % 4; });
    }
  }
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

// Blocks that span rows or end within one, each dtype, and two bands that differ in their scaling.
void add_scalings(std::vector<MatrixForm>& forms) {
  using enum element::FloatType;
  constexpr element::U8 kWhole = element::kWholeSide;
  const std::array<element::Scaling, 5> scalings{{{0, 4, kFloat16, kFloat16, true},
                                                  {0, 5, kBFloat16, kBFloat16, true},
                                                  {3, 7, kFloat32, kBFloat16, false},
                                                  {0, kWhole, kBFloat16, kFloat32, false},
                                                  {kWhole, kWhole, kFloat32, kFloat32, false}}};
  for (const Encoding& encoding : encodings()) {
    for (std::size_t i = 0; encoding.layout != nullptr && i < scalings.size(); ++i) {
      const element::Scaling next = scalings.at((i + 1) % scalings.size());
      for (const std::size_t columns : {80, 1056, 1030}) {
        forms.push_back({{{&encoding, 19, scalings.at(i)}, {&encoding, 19, next}}, columns, {}});
      }
    }
  }
}

std::vector<MatrixForm> forms_to_try() {
  std::vector<MatrixForm> forms;
  for (const Encoding& encoding : encodings()) {
    for (const std::size_t groups : {1, 2, 9, 77, 128}) {
      forms.push_back({{{&encoding, 3}}, groups * encoding.group_values, {}});
    }
    // Several tiles, and a ragged one.
    forms.push_back({{{&encoding, 37}}, 768, {}});
    // The second band starts at an odd address.
    forms.push_back({{{find_encoding("MXFP4"), 3}, {&encoding, 3}}, 256, {2, 3}});
  }
  forms.push_back({{{find_encoding("MXFP4"), 1}, {find_encoding("F32"), 1}}, 32, {2, 1}});
  add_scalings(forms);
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

TEST(Encoded, ScatteredMatricesDecodeTogether) {
  std::mt19937 random(5);
  const Encoding* encoding = find_encoding("Q4_K");
  const MatrixForm form({{encoding, 9}, {encoding, 9}}, 256, {2, 9});
  const Bytes stack = random_stack(form, 3, random);
  std::vector<const void*> matrices;
  Bytes expected;
  while (matrices.size() < 40) {
    matrices.push_back(&stack[random() % 3 * form.bytes()]);
    const Bytes one = decoded(&select_cpu_kernels(),
                              {form, matrices.back(), 0, form.rows(), nullptr, DType::kBFloat16});
    expected.insert(expected.end(), one.begin(), one.end());
  }
  const RowsToDecode rows{form,    nullptr, 0, 40 * form.rows(), expected.data(), DType::kBFloat16,
                          matrices};
  EXPECT_EQ(launches_for(rows).size(), 2U);
  for (const CpuKernels* kernels : processors()) EXPECT_EQ(decoded(kernels, rows), expected);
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

// Returns the products as floats, of the inputs as `dtype` rounds them.
std::vector<float> multiplied_as(DType dtype, const CpuKernels* kernels, const MatrixForm& form,
                                 const Bytes& matrix, std::vector<float>& inputs) {
  const auto convert = select_cpu_kernels().convert;
  const std::vector<const void*> matrices(inputs.size() / form.columns(), matrix.data());
  std::vector<float> narrow(inputs.size());
  convert(dtype, narrow.data(), DType::kFloat32, inputs.data(), inputs.size());
  convert(DType::kFloat32, inputs.data(), dtype, narrow.data(), inputs.size());
  const auto outputs = multiplied(kernels, {form, matrices, narrow.data(), nullptr, dtype});
  std::vector<float> wide(outputs.size());
  convert(DType::kFloat32, wide.data(), dtype, outputs.data(), outputs.size());
  return wide;
}

// Holds each processor to the exact product, less the rounding of a result and of a long sum.
void expect_right_products(const MatrixForm& form, const Bytes& matrix, std::vector<float> inputs) {
  const std::size_t columns = form.columns();
  const auto values =
      floats_in(decoded(&select_cpu_kernels(), {form, matrix.data(), 0, form.rows()}));
  for (const auto& [dtype, rounding, summing] :
       {std::tuple(DType::kFloat32, 0.0, 2e-6), {DType::kBFloat16, 0x1p-8, 0x1p-14}}) {
    const auto on_gpu = multiplied_as(dtype, nullptr, form, matrix, inputs);
    for (const CpuKernels* kernels : supported_cpu_kernels()) {
      SCOPED_TRACE(std::string(form.bands()[0].encoding->name) + " on " + kernels->name);
      const auto outputs = multiplied_as(dtype, kernels, form, matrix, inputs);
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        const auto [sum, magnitude] = exact_product(&values[i % form.rows() * columns],
                                                    &inputs[i / form.rows() * columns], columns);
        ASSERT_NEAR(outputs[i], sum, rounding * std::abs(sum) + summing * magnitude) << i;
      }
      EXPECT_TRUE(outputs == on_gpu || kernels->name == std::string("baseline"));
    }
  }
}

TEST(Encoded, AMatrixTakesAnyNumberOfVectorsOfAnySize) {
  std::mt19937 random(3);
  for (const Encoding& encoding : encodings()) {
    const MatrixForm form({{&encoding, 19}}, 1280, {});
    std::vector<float> inputs(23 * form.columns());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const int vector = static_cast<int>(i / form.columns());
      inputs[i] = std::ldexp(std::normal_distribution<float>()(random), 2 * vector - 30);
    }
    expect_right_products(form, random_stack(form, 1, random), inputs);
  }
}

TEST(Encoded, TheLargestCodesAndInputsOverflowNoSum) {
  std::vector<float> inputs;
  // Near the ends of the range of two limbs and of three, and with the lower limbs at theirs.
  for (const float value : {1.0F, 0x1.f7fffep0F, 0x1.fap0F, 0x1.fbfffep0F, 0x1.fep0F, 0x1.fffffep0F,
                            0x1.f3fcp0F, 0x1.f2p0F, 0x1.f3ffp0F, 0x1.f4p0F, 0.0F}) {
    for (const float sign : {1.0F, -1.0F}) inputs.insert(inputs.end(), 256, sign * value);
  }
  // Every byte is a code, but for those that hold the scale.
  const std::map<std::string, std::pair<std::size_t, std::size_t>> scales{
      {"Q8_0", {0, 2}},  {"Q4_K", {0, 4}},   {"Q6_K", {208, 2}}, {"MXFP4", {0, 1}},
      {"Q4_0", {0, 2}},  {"Q4_1", {0, 4}},   {"Q5_0", {0, 2}},   {"Q5_1", {0, 4}},
      {"Q2_K", {80, 4}}, {"Q3_K", {108, 2}}, {"Q5_K", {0, 4}},   {"IQ4_NL", {0, 2}},
      {"IQ4_XS", {0, 2}}};
  for (const auto& [name, scale] : scales) {
    const MatrixForm form({{find_encoding(name), 1}}, 256, {});
    for (const std::uint8_t code : {0x00, 0x77, 0x7f, 0x80, 0xff}) {
      Bytes matrix(form.bytes(), code);
      for (std::size_t at = 0; at < matrix.size(); at += find_encoding(name)->group_bytes) {
        std::fill_n(&matrix[at + scale.first], scale.second, 0x70);
      }
      if (name == "Q6_K") std::fill_n(&matrix[192], 16, 0x80);
      expect_right_products(form, matrix, inputs);
    }
  }
}

TEST(Encoded, AnInputThatIsNotFiniteShowsInEveryResult) {
  std::mt19937 random(4);
  for (const Encoding& encoding : encodings()) {
    const MatrixForm form({{&encoding, 3}}, 256, {});
    const Bytes matrix = random_stack(form, 1, random);
    std::vector<float> inputs(2 * form.columns(), 1);
    inputs[77] = INFINITY;
    inputs[300] = NAN;
    for (const CpuKernels* kernels : processors()) {
      for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
        for (const float output : multiplied_as(dtype, kernels, form, matrix, inputs)) {
          EXPECT_FALSE(std::isfinite(output)) << encoding.name;
        }
      }
    }
  }
}

// Two matrices and two vectors, with all four products, in a GPU that is made of host memory.
class Shares : public testing::TestWithParam<DType> {
 protected:
  static constexpr std::uint8_t kUntouched = 0xab;

  Shares() {
    std::vector<float> values(2 * form.columns());
    for (float& value : values) value = std::normal_distribution<float>()(random);
    kernels.convert(dtype, inputs.data(), DType::kFloat32, values.data(), values.size());
  }

  // Of the stored rows `first` up to `stop`, cut from the whole product.
  Bytes expected(std::size_t matrix, std::size_t vector, std::size_t first, std::size_t stop) {
    const std::array<const void*, 1> matrices{&stack[matrix * form.bytes()]};
    Bytes product(output_bytes);
    multiply_as_a_gpu(launches_for(
        MatrixProducts{form, matrices, &inputs[vector * input_bytes], product.data(), dtype}));
    for (std::size_t row = 0; row < form.rows(); ++row) {
      const std::size_t place = row % 21 * 2 + row / 21;
      if (row < first || row >= stop)
        std::fill_n(&product[place * size_of(dtype)], size_of(dtype), kUntouched);
    }
    return product;
  }

  Bytes output(std::size_t index) {
    return {outputs.begin() + index * output_bytes, outputs.begin() + (index + 1) * output_bytes};
  }

  void wait_for_gpu() {
    std::promise<void> finished;
    gpu.fence(0, [&](const std::exception_ptr&) { finished.set_value(); });
    finished.get_future().wait();
  }

  const CpuKernels& kernels = select_cpu_kernels();
  const DType dtype = GetParam();
  const MatrixForm form{{{find_encoding("Q4_K"), 9},
                         {find_encoding("Q4_K"), 12},
                         {find_encoding("BF16"), 2},
                         {find_encoding("MXFP4_PAIRS"), 19}},
                        512,
                        {2, 21}};
  const std::size_t input_bytes = form.columns() * size_of(dtype);
  const std::size_t output_bytes = form.rows() * size_of(dtype);
  std::mt19937 random{2};
  const Bytes stack = random_stack(form, 2, random);
  Bytes inputs = Bytes(2 * input_bytes);
  Bytes outputs = Bytes(4 * output_bytes, kUntouched);
  LateGpu gpu;
};

TEST_P(Shares, TheHostMultipliesAnyRangeOfRowsByAnyOfItsVectors) {
  if (kernels.name == std::string("baseline")) GTEST_SKIP() << "it has no fused multiply-add";
  PreparedVectors prepared(kernels);
  prepared.reset({DType::kFloat32, 1, 77}, DType::kFloat32, 1);
  prepared.reset(form, dtype, 2);
  for (const std::size_t i : {0, 1}) prepared.prepare(i, &inputs[i * input_bytes]);
  const std::array<VectorUse, 2> uses{{{1, outputs.data()}, {0, &outputs[output_bytes]}}};
  prepared.fetch(form, stack.data(), 5, 40);
  prepared.multiply(form, stack.data(), 5, 12, uses, true);
  prepared.multiply(form, stack.data(), 12, 40, uses, true);
  EXPECT_EQ(output(0), expected(0, 1, 5, 40));
  EXPECT_EQ(output(1), expected(0, 0, 5, 40));
  prepared.reset({DType::kBFloat16, 1, form.columns()}, dtype, 2);
  EXPECT_THAT([&] { prepared.multiply(form, stack.data(), 0, 1, uses); },
              throws<Error>("another form"));
}

TEST_P(Shares, TheGpuFindsEachPairsMatrixAndSkipsThoseWithNone) {
  const std::uint8_t* first = stack.data();
  const std::array<const void*, 4> matrices{first, nullptr, nullptr, first};
  const PairProducts products{form, matrices.data(), form.bytes(),   4,
                              2,    inputs.data(),   outputs.data(), dtype};
  EXPECT_EQ(launches_for(products).size(), 3U);
  gpu.multiply_pairs(0, products);
  wait_for_gpu();
  for (std::size_t pair = 0; pair < 4; ++pair) {
    EXPECT_EQ(output(pair), expected(1, pair / 2, 0, matrices.at(pair) != nullptr ? 42 : 0));
  }
}

TEST_P(Shares, TheGpuStopsAtTheRowThatItReads) {
  for (const std::uint32_t stop : {0, 1, 21, 22, 30, 42, 1000}) {
    gpu.multiply_dense(0, {form, stack.data(), &stop, 2, inputs.data(), outputs.data(), dtype});
    wait_for_gpu();
    for (const std::size_t i : {0, 1}) EXPECT_EQ(output(i), expected(0, i, 0, stop)) << stop;
  }
}

INSTANTIATE_TEST_SUITE_P(Encoded, Shares,
                         testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16));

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

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/bytes.h"
#include "gguf/header.h"
#include "overspill/error.h"

namespace overspill::gguf_test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::uint32_t kF32 = 0, kQ8 = 8, kQ4K = 12, kIq3S = 21, kQ6K = 14;
constexpr std::uint64_t kHuge = std::uint64_t{1} << 40;

template <typename T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}
std::string u32(std::uint32_t value) { return bytes_of(value); }
std::string u64(std::uint64_t value) { return bytes_of(value); }
std::string text(const std::string& letters) { return u64(letters.size()) + letters; }

struct Entry {
  std::string name;
  std::vector<std::uint64_t> sizes;  // Columns first.
  std::uint32_t type;
  std::uint64_t offset;
};

struct Sample {
  std::uint32_t version = 3;
  std::vector<std::string> keys{
      text("name") + u32(8) + text("tiny"), text("bias") + u32(1) + bytes_of<std::int8_t>(-3),
      text("tokens") + u32(9) + u32(8) + u64(3) + text("a") + text("") + text("ccc"),
      text("scores") + u32(9) + u32(6) + u64(2) + bytes_of(0.5F) + bytes_of(-2.0F)};
  std::vector<Entry> entries{
      {"first", {256, 2}, kQ6K, 0}, {"second", {5}, kF32, 448}, {"third", {256, 2, 3}, kQ4K, 480}};
  std::size_t weight_bytes = 480 + 6 * 144;
  std::size_t alignment = 32;

  [[nodiscard]] std::string header() const {
    std::string all = "GGUF" + u32(version) + u64(entries.size()) + u64(keys.size());
    for (const std::string& key : keys) all += key;
    for (const Entry& entry : entries) {
      all += text(entry.name) + u32(entry.sizes.size());
      for (const std::uint64_t size : entry.sizes) all += u64(size);
      all += u32(entry.type) + u64(entry.offset);
    }
    return all;
  }

  [[nodiscard]] std::string file() const {
    std::string all = header();
    all.resize(round_up(all.size(), alignment) + weight_bytes);
    return all;
  }
};

// Zeros follow `start`, up to the size.
gguf::Header read(const std::string& start, std::uint64_t size_bytes,
                  std::size_t* asked = nullptr) {
  return gguf::read_header({"it.gguf", size_bytes, [&](std::uint64_t offset, std::size_t bytes) {
                              EXPECT_LE(offset + bytes, size_bytes);
                              if (asked != nullptr) *asked += bytes;
                              std::string part =
                                  start.substr(std::min(offset, start.size()), bytes);
                              part.resize(bytes);
                              return part;
                            }});
}

gguf::Header read(const std::string& file) { return read(file, file.size()); }

std::string refusal(const std::string& file) {
  try {
    read(file);
  } catch (const FormatError& error) {
    return error.what();
  }
  return "accepted";
}

template <typename Change>
std::string refusal_after(Change change) {
  Sample sample;
  change(sample);
  return refusal(sample.file());
}

template <typename T>
const std::vector<T>& items(const gguf::Header& header, const std::string& key) {
  return std::get<std::vector<T>>(header.metadata.at(key).items);
}

TEST(Gguf, GivesValuesAndPlaces) {
  for (const std::uint32_t version : {2, 3}) {
    const Sample sample{.version = version};
    const gguf::Header header = read(sample.file());
    EXPECT_THAT(items<std::string>(header, "tokens"), ElementsAre("a", "", "ccc"));
    EXPECT_THAT(items<double>(header, "scores"), ElementsAre(0.5, -2));
    EXPECT_THAT(items<std::int64_t>(header, "bias"), ElementsAre(-3));
    EXPECT_FALSE(header.metadata.at("bias").is_array);
    const gguf::Tensor& last = header.tensors.at(2);
    EXPECT_EQ(last.encoding, "Q4_K");
    EXPECT_THAT(last.shape, ElementsAre(3, 2, 256));
    EXPECT_EQ(last.offset_bytes, round_up(sample.header().size(), 32) + 480);
    EXPECT_EQ(last.bytes, 864);
  }
}

TEST(Gguf, FollowsItsOwnAlignmentAndNeedsNoLastPadding) {
  Sample sample{.entries = {{"late", {32}, kQ8, 1024}, {"early", {3}, kF32, 0}},
                .weight_bytes = 1024 + 34,
                .alignment = 1024};
  sample.keys.push_back(text("general.alignment") + u32(4) + u32(1024));
  EXPECT_EQ(read(sample.file()).tensors.at(1).offset_bytes, 2048);
  sample.entries.clear();
  EXPECT_TRUE(read(sample.header()).tensors.empty());
}

TEST(Gguf, ReadsStringsThatSpanItsReads) {
  Sample sample;
  std::string tokens;
  for (std::size_t i = 0; i < 1500; ++i) tokens += text(std::string(i, 'a' + i % 26));
  sample.keys = {text("many") + u32(9) + u32(8) + u64(1500) + tokens,
                 text("long") + u32(8) + text(std::string(5 * kMiB, 'z'))};
  const gguf::Header header = read(sample.file());
  for (std::size_t i = 0; i < 1500; ++i) {
    ASSERT_EQ(items<std::string>(header, "many").at(i), std::string(i, 'a' + i % 26));
  }
  EXPECT_TRUE(items<std::string>(header, "long").at(0) == std::string(5 * kMiB, 'z'));
}

TEST(Gguf, NamesTheTensorAtFault) {
  const auto with_third = [](const Entry& entry) {
    return refusal_after([&](Sample& sample) { sample.entries[2] = entry; });
  };
  EXPECT_THAT(with_third({"third", {256, 6}, kQ4K, 448}), HasSubstr("second overlaps third"));
  EXPECT_THAT(with_third({"third", {256, 6}, kQ4K, 512}), HasSubstr("ends before third does"));
  EXPECT_THAT(with_third({"third", {256, 6}, kQ4K, -std::uint64_t{32}}),
              HasSubstr("ends before third does"));
  EXPECT_THAT(with_third({"third", {256, 5}, kQ4K, 484}), HasSubstr("third does not start at a"));
  EXPECT_THAT(with_third({"third", {256, 5}, kQ4K, 512}),
              HasSubstr("third does not start where second ends"));
  EXPECT_THAT(with_third({"third", {256, 4}, kQ4K, 480}), HasSubstr("288 bytes after third"));
  EXPECT_THAT(with_third({"third", {128, 12}, kQ4K, 480}), HasSubstr("third has 128 columns"));
  EXPECT_THAT(with_third({"third", {256, kHuge, kHuge}, kQ4K, 480}), HasSubstr("third claims a"));
  EXPECT_THAT(with_third({"third", {256, 0}, kQ4K, 480}), HasSubstr("third claims a"));
  EXPECT_THAT(with_third({"third", {256, 6, 1, 1, 1, 1}, kQ4K, 480}), HasSubstr("third claims 6"));
  EXPECT_THAT(with_third({"first", {256, 6}, kQ4K, 480}), HasSubstr("tensor first twice"));
  EXPECT_THAT(with_third({"\x1b[2J", {256, 6}, kQ4K, 480}),
              HasSubstr("tensor after second has no valid name"));
  EXPECT_THAT(with_third({"third", {256, 6}, kIq3S, 480}),
              HasSubstr("third in it.gguf is stored as IQ3_S"));
  EXPECT_THAT(with_third({"third", {256, 6}, 999, 480}), HasSubstr("the unknown type 999"));
}

TEST(Gguf, NamesTheKeyAtFault) {
  const auto with_key = [](const std::string& key) {
    return refusal_after([&](Sample& sample) { sample.keys.push_back(key); });
  };
  EXPECT_THAT(with_key(Sample().keys[0]), HasSubstr("key name twice"));
  EXPECT_THAT(with_key(text("odd") + u32(13)), HasSubstr("value of odd has the unknown type 13"));
  EXPECT_THAT(with_key(text("odd") + u32(9) + u32(9) + u64(0)), HasSubstr("odd is an array of"));
  for (const std::string& value : {u32(4) + u32(0), u32(4) + u32(48), u32(8) + text("32"),
                                   u32(9) + u32(4) + u64(0), u32(10) + u64(kHuge)}) {
    EXPECT_THAT(with_key(text("general.alignment") + value), HasSubstr("general.alignment is not"));
  }
}

TEST(Gguf, RefusesAbsurdLengthsInAHugeFileAfterOneRead) {
  const std::string one_key = "GGUF" + u32(3) + u64(0) + u64(1);
  for (const std::string& start :
       {"GGUF" + u32(3) + u64(kGiB) + u64(0), "GGUF" + u32(3) + u64(0) + u64(kGiB),
        one_key + u64(kGiB), one_key + text("key") + u32(8) + u64(kGiB),
        one_key + text("key") + u32(9) + u32(0) + u64(5'000'000),
        one_key + text("key") + u32(9) + u32(8) + u64(kGiB),
        one_key + text("key") + u32(9) + u32(8) + u64(2) + u64(2 * kMiB)}) {
    std::size_t asked = 0;
    EXPECT_THROW(read(start, kHuge, &asked), FormatError);
    EXPECT_LE(asked, 256 * kKiB);
  }
}

TEST(Gguf, RefusesAFileCutAnywhere) {
  const std::string file = Sample().file();
  for (std::size_t size = 1; size < file.size(); ++size) {
    ASSERT_THAT(refusal(file.substr(0, size)), HasSubstr("it ends before"));
  }
}

std::string mutated(std::string file, std::size_t header_bytes, std::mt19937_64& random) {
  for (std::size_t left = 1 + random() % 3; left > 0 && !file.empty(); --left) {
    const std::size_t at = random() % std::min(header_bytes, file.size());
    const std::uint64_t near_a_power = (std::uint64_t{1} << random() % 64) + random() % 3 - 1;
    switch (random() % 6) {
      case 0:
        file[at] ^= static_cast<char>(1 << random() % 8);
        break;
      case 1:
        file[at] = static_cast<char>(random() % 42);
        break;
      case 2:
        file.replace(at, 8, u64(near_a_power));
        break;
      case 3:
        file.replace(at, 8, u64(-near_a_power));
        break;
      case 4:
        file.erase(at, 1 + random() % 40);
        break;
      default:
        file.insert(at, file.substr(random() % file.size(), 1 + random() % 40));
    }
  }
  return file;
}

// For a long run: --gtest_filter=Gguf.Surv* --gtest_shuffle --gtest_repeat=1000
TEST(Gguf, SurvivesMutations) {
  const auto seed = GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
  std::mt19937_64 random(seed);
  Sample sample;
  sample.keys.push_back(text("general.alignment") + u32(4) + u32(32));
  const std::string clean = sample.file();
  const std::size_t header_bytes = sample.header().size();
  int accepted = 0;
  for (int i = 0; i < 10'000; ++i) {
    const std::string file = mutated(clean, header_bytes, random);
    try {
      std::uint64_t reached = 0;
      for (const gguf::Tensor& tensor : read(file).tensors) {
        ASSERT_GE(tensor.offset_bytes, reached);
        ASSERT_LT(tensor.offset_bytes, file.size());
        ASSERT_LE(tensor.bytes, file.size() - tensor.offset_bytes);
        reached = tensor.offset_bytes + tensor.bytes;
      }
      ++accepted;
    } catch (const FormatError& error) {
      ASSERT_TRUE(std::ranges::all_of(std::string_view(error.what()),
                                      [](char c) { return c >= ' ' && c <= '~'; }));
    }
  }
  EXPECT_GT(accepted, 0);  // A changed name or value is still a valid file.
}

}  // namespace
}  // namespace overspill::gguf_test

#include "store/link_pacer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <memory>
#include <vector>

#include "overspill/error.h"

namespace overspill::link_pacer_test {
namespace {

using testing::ElementsAre;

constexpr std::size_t kPiece = LinkPacer::kPieceBytes;

class Pacing : public testing::Test {
 protected:
  void copy(std::size_t bytes) {
    pacer.copy(memory.get(), memory.get(), bytes,
               [this](const std::exception_ptr& error) { failures.push_back(error != nullptr); });
  }

  void finish_oldest(const std::exception_ptr& error = nullptr) {
    const Done done = std::move(link.front());
    link.pop_front();
    done(error);
  }

  // It is never touched, and so takes no RAM.
  std::unique_ptr<std::byte[]> memory =                         // NOLINT(*-c-arrays)
      std::make_unique_for_overwrite<std::byte[]>(5 * kPiece);  // NOLINT(*-c-arrays)
  std::deque<Done> link;
  std::vector<std::pair<std::size_t, std::size_t>> sent;  // Offsets and sizes.
  std::vector<bool> failures;
  LinkPacer pacer{[this](std::byte* to, const std::byte* from, std::size_t bytes, Done done) {
    EXPECT_EQ(to, from);
    sent.emplace_back(to - memory.get(), bytes);
    link.push_back(std::move(done));
  }};
};

TEST_F(Pacing, ACopyGoesWholeUnlessTheDiskIsInUse) {
  copy(5 * kPiece);
  EXPECT_THAT(sent, ElementsAre(std::pair(0, 5 * kPiece)));

  pacer.note_read_for_gpu();
  for (std::size_t bytes = 0; bytes < LinkPacer::kPacedBytes; bytes += 4 * kPiece) copy(4 * kPiece);
  while (!link.empty()) finish_oldest();
  EXPECT_EQ(sent.back().second, kPiece);
  copy(5 * kPiece);
  EXPECT_EQ(sent.back().second, 5 * kPiece);

  pacer.note_read_for_gpu();
  pacer.forget_reads();
  copy(4 * kPiece);
  EXPECT_EQ(sent.back().second, 4 * kPiece);
}

TEST_F(Pacing, AStagingBufferPassesMostOfALargeCopy) {
  pacer.note_read_for_gpu();
  copy(4 * kPiece + 1);
  copy(7);
  finish_oldest(std::make_exception_ptr(Error("a piece failed")));
  while (!link.empty()) finish_oldest();
  EXPECT_THAT(sent, ElementsAre(std::pair(0, kPiece), std::pair(kPiece, kPiece),
                                std::pair(2 * kPiece, kPiece), std::pair(0, 7),
                                std::pair(3 * kPiece, kPiece), std::pair(4 * kPiece, 1)));
  EXPECT_THAT(failures, ElementsAre(false, true));
}

}  // namespace
}  // namespace overspill::link_pacer_test

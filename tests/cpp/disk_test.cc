#include <gtest/gtest.h>
#include <linux/fs.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <numeric>

#include "base/bytes.h"
#include "fakes.h"
#include "io/scratch.h"
#include "overspill/error.h"
#include "system_calls.h"

namespace overspill::disk_test {
namespace {

constexpr std::size_t kBytes = 5 * kMiB + 3 * kPageBytes;

struct alignas(kPageBytes) Pages {
  std::array<std::uint32_t, kBytes / 4> words;
};

class Disk : public testing::Test {
 protected:
  static void run(DiskQueue& queue, const std::vector<DiskRequest>& requests) {
    Waiter waiter;
    for (const DiskRequest& request : requests)
      queue.submit(request, Priority::kDemand, waiter.add());
    waiter.wait();
  }

  // Writes two neighbouring ranges that straddle stripes, and reads them back.
  void round_trip(std::unique_ptr<IoBackend> backend, Caching caching, std::size_t folder_count) {
    std::vector<std::string> folders(folder_count);
    for (std::size_t i = 0; i < folder_count; ++i) folders[i] = folder_ / std::to_string(i);
    Scratch scratch(folders, caching);
    DiskQueue queue(std::move(backend));
    const auto pages = std::make_unique<Pages>();
    auto* data = reinterpret_cast<std::byte*>(pages.get());
    const std::array offsets{scratch.allocate(kBytes), scratch.allocate(kBytes)};
    for (const std::uint64_t offset : offsets) {
      std::iota(pages->words.begin(), pages->words.end(), offset);
      run(queue, scratch.requests(true, data, kBytes, offset));
    }
    for (const std::uint64_t offset : offsets) {
      pages->words.fill(0);
      run(queue, scratch.requests(false, data, kBytes, offset));
      for (std::size_t i = 0; i < pages->words.size(); ++i) ASSERT_EQ(pages->words[i], offset + i);
    }
    for (const auto& each : folders) EXPECT_TRUE(std::filesystem::is_empty(each));
  }

  TemporaryFolder folder_;
};

TEST_F(Disk, ThreadsMoveStripedData) {
  round_trip(make_thread_backend(), Caching::kDirectIfPossible, 3);
}

TEST_F(Disk, UringMovesStripedData) {
  auto backend = make_uring_backend();
  if (!backend) GTEST_SKIP() << "io_uring is not available";
  round_trip(std::move(backend), Caching::kDirectIfPossible, 2);
}

TEST_F(Disk, BufferedFilesWork) { round_trip(make_thread_backend(), Caching::kBuffered, 1); }

TEST_F(Disk, ShortAndInterruptedTransfersAreFinished) {
  std::atomic<int> calls = 0;
  const auto fault = [&](IoOperation& op) -> std::optional<std::int64_t> {
    if (++calls % 3 == 0) return -EINTR;
    op.bytes = std::min(op.bytes, 75 * kPageBytes);
    return std::nullopt;
  };
  round_trip(std::make_unique<LateDisk>(fault), Caching::kDirectIfPossible, 1);
}

TEST_F(Disk, AFullDiskNamesTheFolderAndTheRemedy) {
  const auto attempt = [&] {
    round_trip(std::make_unique<LateDisk>([](IoOperation&) { return -ENOSPC; }), Caching::kBuffered,
               1);
  };
  EXPECT_THAT(attempt, throws<StorageError>(folder_ / "0: No space left on device. Free some"));
}

TEST_F(Disk, OnlyPaddingMayLiePastTheEndOfAFile) {
  const auto file =
      File::open(folder_.write("short", std::string(5000, 'x')), Caching::kDirectIfPossible);
  DiskQueue queue(select_io_backend());
  const auto pages = std::make_unique<Pages>();
  DiskRequest request{file.get(), false, reinterpret_cast<std::byte*>(pages.get()), 8192, 0, 3192};
  run(queue, {request});
  EXPECT_EQ(request.data[4999], std::byte{'x'});
  --request.optional_bytes;
  EXPECT_THAT([&] { run(queue, {request}); }, throws<FormatError>("short ends before byte 5001"));
}

// Completes operations only when told to, and notes the order in which they came.
struct Manual final : IoBackend {
  [[nodiscard]] const char* name() const override { return "manual"; }
  void submit(IoOperation operation) override { seen.push_back(std::move(operation)); }
  std::deque<IoOperation> seen;
};

TEST_F(Disk, OnlySmallReadsQueueDeeply) {
  const auto file = File::open(folder_.write("file", ""), Caching::kBuffered);
  const auto in_flight = [&](bool is_write, std::size_t bytes) {
    auto backend = std::make_unique<Manual>();
    auto& seen = backend->seen;
    DiskQueue queue(std::move(backend));
    for (std::size_t i = 0; i < 2 * kQueueDepth; ++i) {
      queue.submit({file.get(), is_write, nullptr, bytes, 0}, Priority::kDemand,
                   [](const std::exception_ptr&) {});
    }
    seen.front().finished(-EIO);
    return seen.size() - 1;
  };
  EXPECT_EQ(in_flight(false, kPageBytes), kQueueDepth);
  EXPECT_EQ(in_flight(false, kMiB), kBulkQueueDepth);
  EXPECT_EQ(in_flight(true, kPageBytes), kBulkQueueDepth);
}

TEST_F(Disk, DemandsOvertakeWriteBacks) {
  auto backend = std::make_unique<Manual>();
  auto& seen = backend->seen;
  DiskQueue queue(std::move(backend));
  const auto file = File::open(folder_.write("file", ""), Caching::kBuffered);
  const auto submit = [&](Priority priority) {
    queue.submit({file.get(), false, nullptr, kPageBytes, static_cast<std::uint64_t>(priority)},
                 priority, [](const std::exception_ptr&) {});
  };
  for (std::size_t i = 0; i <= kQueueDepth; ++i) submit(Priority::kWriteBack);
  submit(Priority::kPrefetch);
  submit(Priority::kDemand);
  ASSERT_EQ(seen.size(), kQueueDepth);
  for (std::uint64_t i = 0; i < 3; ++i) {
    seen[i].finished(kPageBytes);
    EXPECT_EQ(seen.back().offset, i);
  }
}

TEST_F(Disk, ReleasedSpaceIsMergedAndUsedAgain) {
  Scratch scratch({folder_ / "scratch"}, Caching::kBuffered);
  const std::array offsets{scratch.allocate(100), scratch.allocate(kPageBytes),
                           scratch.allocate(1)};
  for (const std::size_t i : {0, 2, 1}) scratch.release(offsets[i], kPageBytes);
  EXPECT_EQ(scratch.allocate(3 * kPageBytes), 0);
  EXPECT_EQ(scratch.peak_bytes(), 3 * kPageBytes);
}

TEST_F(Disk, ScratchIsRewrittenInPlace) {
  std::vector<SystemCall> calls;
  const Interception watching([&](SystemCall& call) {
    calls.push_back(call);
    return 0;
  });
  Scratch({folder_ / "scratch"}, Caching::kDirectIfPossible).allocate(kMiB);
  // btrfs ignores the flag once the file has any space.
  const auto flagging = std::ranges::find(calls, "set_flags", &SystemCall::name);
  ASSERT_LT(flagging, std::ranges::find(calls, "fallocate", &SystemCall::name));
  EXPECT_NE(flagging->file_flags & FS_NOCOW_FL, 0);
}

TEST_F(Disk, TwoFoldersOnOneDriveHaveItsRoomOnce) {
  const auto capacity = [](const std::vector<std::string>& folders) {
    return static_cast<double>(Scratch(folders, Caching::kBuffered).capacity_bytes());
  };
  // Other programs may use the drive meanwhile.
  EXPECT_NEAR(capacity({folder_ / "a", folder_ / "b"}) / capacity({folder_ / "a"}), 1, 0.25);
}

}  // namespace
}  // namespace overspill::disk_test

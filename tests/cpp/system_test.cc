#include "base/system.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include "base/bytes.h"
#include "device/cards.h"
#include "fakes.h"

namespace overspill::system_test {
namespace {

class Memory : public testing::Test {
 protected:
  Memory() {
    root_.write("proc/meminfo", "MemTotal: 8000 kB\nMemFree: 1 kB\nMemAvailable: 6000 kB\n");
  }

  [[nodiscard]] std::pair<std::size_t, std::size_t> found() const {
    const HostMemory memory = host_memory(root_ / "");
    return {memory.total_bytes, memory.available_bytes};
  }

  TemporaryFolder root_;
};

TEST_F(Memory, IsTheMachinesWithoutALimit) {
  root_.write("proc/self/cgroup", "0::/job\n");
  root_.write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(found(), std::pair(8000 * kKiB, 6000 * kKiB));
}

TEST_F(Memory, IsTheTightestAncestorsLessWhatCannotBeReclaimed) {
  root_.write("proc/self/cgroup", "0::/pod/job\n");
  root_.write("sys/fs/cgroup/pod/job/memory.max", "5000\n");
  root_.write("sys/fs/cgroup/pod/memory.max", "3000\n");
  root_.write("sys/fs/cgroup/pod/memory.current", "2500\n");
  root_.write("sys/fs/cgroup/pod/memory.stat", "shmem 700\ninactive_file 1500\n");
  EXPECT_EQ(found(), std::pair(3000UL, 2000UL));
}

TEST_F(Memory, CountsCachedFilesAsFreeThoughActiveMappedOrDirtyButNeverSharedMemory) {
  root_.write("proc/self/cgroup", "0::/\n");
  root_.write("sys/fs/cgroup/memory.max", "6400\n");
  root_.write("sys/fs/cgroup/memory.current", "6200\n");
  root_.write("sys/fs/cgroup/memory.stat",
              "file 6000\nshmem 1000\nfile_mapped 3000\nfile_dirty 700\ninactive_file 400\n"
              "active_file 4600\nslab_reclaimable 30\n");
  EXPECT_EQ(found(), std::pair(6400UL, 5230UL));

  root_.write("proc/self/cgroup", "4:memory:/\n");
  root_.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  root_.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root_.write("sys/fs/cgroup/memory/memory.stat",
              "active_file 9\ntotal_cache 2600\ntotal_shmem 500\ntotal_mapped_file 570\n"
              "total_dirty 90\ntotal_inactive_file 100\ntotal_active_file 2000\n");
  EXPECT_EQ(found(), std::pair(4000UL, 3100UL));
}

TEST_F(Memory, ReadsVersionOneInsideAContainer) {
  root_.write("proc/self/cgroup", "4:memory:/docker/unseen\n0::/\n");
  root_.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  root_.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(found(), std::pair(4000UL, 3000UL));
}

TEST(Sizes, AQuotedSizeIsEnoughWhenTypedBack) {
  EXPECT_EQ(format_bytes(3 * kGiB / 2), "1.50GiB");
  std::mt19937_64 random(0);
  for (int i = 0; i < 2000; ++i) {
    const std::uint64_t bytes = random() >> (18 + i % 46);
    EXPECT_GE(parse_bytes(format_bytes(bytes)), bytes);
    EXPECT_LE(parse_bytes(format_bytes(bytes)), bytes + bytes / 99 + 1);
  }
}

TEST(Cards, OneWithNoDriverIsFoundOnTheBus) {
  if (dlopen("libcuda.so.1", RTLD_NOW) != nullptr) GTEST_SKIP() << "the driver would answer";
  const TemporaryFolder root;
  const auto plug_in = [&](const std::string& slot, const char* vendor, const char* kind) {
    root.write("sys/bus/pci/devices/" + slot + "/vendor", vendor);
    root.write("sys/bus/pci/devices/" + slot + "/class", kind);
  };
  plug_in("sound", "0x10de\n", "0x040300\n");
  plug_in("radeon", "0x1002\n", "0x030000\n");
  EXPECT_EQ(describe_card(root / ""), "");
  root.write("dev/kfd", "");
  EXPECT_EQ(describe_card(root / ""), "an AMD card");
  plug_in("tesla", "0x10de\n", "0x030200\n");
  EXPECT_THAT(describe_card(root / ""), testing::HasSubstr("NVIDIA card with no driver"));
}

}  // namespace
}  // namespace overspill::system_test

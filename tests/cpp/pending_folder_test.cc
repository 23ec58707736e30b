#include "io/pending_folder.h"

#include <gtest/gtest.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <thread>

#include "fakes.h"
#include "overspill/error.h"
#include "system_calls.h"

namespace overspill::pending_folder_test {
namespace {

namespace fs = std::filesystem;
using Files = std::map<std::string, std::string>;

// What a reader finds, following links.
Files read_all(const fs::path& folder) {
  Files files;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.')) entry.disable_recursion_pending();
    if (!fs::is_regular_file(entry->path())) continue;
    std::ostringstream contents;
    contents << std::ifstream(entry->path()).rdbuf();
    files[entry->path().lexically_relative(folder)] = contents.str();
  }
  return files;
}

bool is_tidy(const fs::path& folder) {
  return !fs::exists(folder / ".overspill-save") &&
         !fs::is_symlink(fs::symlink_status(folder / "config.json")) &&
         !fs::is_symlink(fs::symlink_status(folder / "stale"));
}

// The parameter says whether the file system has links.
class PendingFolders : public testing::TestWithParam<bool> {
 protected:
  void write_the_old_save() {
    fs::remove_all(out_);
    for (const auto& [name, contents] : old_) root_.write("out/" + name, contents);
    // As in the hub's cache.
    fs::rename(out_ / "weights", root_ / "blob");
    fs::create_symlink("../blob", out_ / "weights");
  }

  void save() {
    PendingFolder pending(out_);
    for (const auto& [name, contents] : new_) {
      if (name != "notes") root_.write(pending.path() / name, contents);
    }
    pending.publish({"stale"});
  }

  static int refuse_links(const SystemCall& call) {
    return !GetParam() && (call.name == "symlink" || call.name == "linkat") ? EPERM : 0;
  }

  const Files old_{{"config.json", "old"},
                   {"weights", "old"},
                   {"stale", "old"},
                   {"sub/part", "old"},
                   {"notes", "mine"}};
  const Files new_{{"config.json", "new"}, {"weights", "new"},    {"added", "new"},
                   {"sub/part", "new"},    {"other/part", "new"}, {"notes", "mine"}};
  TemporaryFolder root_;
  fs::path out_ = root_ / "out";
};

TEST_P(PendingFolders, AKillAtAnyCallLeavesTheOldSaveOrTheNew) {
  write_the_old_save();
  std::vector<fs::path> killed;
  {
    const Interception copy_as_a_kill_would_leave_it([&](SystemCall& call) {
      killed.emplace_back(root_ / std::to_string(killed.size()));
      fs::copy(out_, killed.back(), fs::copy_options::recursive | fs::copy_options::copy_symlinks);
      return refuse_links(call);
    });
    save();
  }
  EXPECT_EQ(read_all(out_), new_);
  EXPECT_TRUE(is_tidy(out_));
  EXPECT_GT(killed.size(), 30);
  std::set<Files> seen;
  for (const fs::path& folder : killed) {
    SCOPED_TRACE(folder);
    if (!GetParam() && !fs::exists(folder / "config.json")) PendingFolder::recover(folder);
    const Files found = *seen.insert(read_all(folder)).first;
    { const PendingFolder next(folder); }
    EXPECT_EQ(read_all(folder), found);
    EXPECT_TRUE(is_tidy(folder));
  }
  EXPECT_THAT(seen, testing::UnorderedElementsAre(old_, new_));
}

TEST_P(PendingFolders, AFailureAtAnyCallLeavesTheOldSaveOrTheNew) {
  for (int turn = 0, calls_left = -1; calls_left < 0; ++turn) {
    SCOPED_TRACE(turn);
    write_the_old_save();
    calls_left = turn;
    try {
      const Interception fail_once(
          [&](SystemCall& call) { return calls_left-- == 0 ? ENOSPC : refuse_links(call); });
      save();
      EXPECT_EQ(read_all(out_), new_);
    } catch (const StorageError&) {
      EXPECT_THAT(read_all(out_), testing::AnyOf(old_, new_));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(WithLinks, PendingFolders, testing::Bool());

TEST(PendingFolder, NeverTakesTheNameOfAFolder) {
  const TemporaryFolder root;
  root.write("out/name/kept", "mine");
  PendingFolder pending(root / "out");
  root.write(pending.path() / "name", "new");
  EXPECT_THROW(pending.publish({}), StorageError);
  EXPECT_EQ(read_all(root / "out"), (Files{{"name/kept", "mine"}}));
}

TEST(PendingFolder, SavesToOneFolderTakeTurns) {
  const TemporaryFolder root;
  const auto save_often = [&](const char* contents) {
    for (int i = 0; i < 5; ++i) {
      PendingFolder pending(root / "out");
      EXPECT_TRUE(fs::is_empty(pending.path()));
      for (const char* name : {"first", "second"}) root.write(pending.path() / name, contents);
      pending.publish({});
      EXPECT_EQ(read_all(root / "out"), (Files{{"first", contents}, {"second", contents}}));
    }
  };
  const std::jthread other(save_often, "theirs");
  save_often("ours");
}

}  // namespace
}  // namespace overspill::pending_folder_test

#include "base/os/limits.h"

#include <gtest/gtest.h>

#include <fstream>
#include <map>

#include "base/os/mapped_file.h"
#include "support/files.h"

namespace nibble::testing {
namespace {

// A machine with 64,000 KiB available.
class FakeSystem {
 public:
  explicit FakeSystem(std::map<std::string, std::string> files) {
    files["proc/meminfo"] = "MemTotal: 99000 kB\nMemFree: 100 kB\nMemAvailable: 64000 kB\n";
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((root() / name).parent_path());
      std::ofstream(root() / name) << text;
    }
  }

  const std::filesystem::path& root() const { return folder_.path(); }

 private:
  TempFolder folder_;
};

TEST(Limits, TheTightestOfNestedCgroupsBinds) {
  const FakeSystem system({{"proc/self/cgroup", "0::/jobs/42/step\n"},
                           {"sys/fs/cgroup/jobs/memory.max", "9000000\n"},
                           {"sys/fs/cgroup/jobs/memory.stat", "anon 3000000\nfile 5000000\nshmem 500000\n"},
                           {"sys/fs/cgroup/jobs/cpu.max", "250000 100000\n"},
                           {"sys/fs/cgroup/jobs/42/memory.max", "7000000\n"},
                           {"sys/fs/cgroup/jobs/42/memory.stat", "anon 1000\n"},
                           {"sys/fs/cgroup/jobs/42/cpu.max", "800000 100000\n"},
                           {"sys/fs/cgroup/jobs/42/step/memory.max", "max\n"},
                           {"sys/fs/cgroup/jobs/42/step/cpu.max", "max 100000\n"}});
  EXPECT_EQ(available_memory({}, system.root()), 5'500'000);
  EXPECT_EQ(core_quota(system.root()), 3);
}

// Docker mounts the container's own cgroup as the root, while /proc still gives the whole path.
TEST(Limits, Version1InAContainer) {
  const FakeSystem system(
      {{"proc/self/cgroup", "7:cpuset:/other\n5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n"},
       {"sys/fs/cgroup/memory/memory.limit_in_bytes", "8000000\n"},
       {"sys/fs/cgroup/memory/memory.stat", "rss 5\nshmem 7\ntotal_rss 1000000\ntotal_shmem 7\n"},
       {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n"},
       {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(available_memory({}, system.root()), 6'999'993);
  EXPECT_EQ(core_quota(system.root()), 2);
}

TEST(Limits, OnlyTheAllowedNumaNodesCount) {
  const FakeSystem system({{"proc/self/cgroup", "4:memory:/\n3:cpu:/\n"},
                           {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"},
                           {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                           {"sys/devices/system/node/node1/meminfo",
                            "Node 1 MemFree: 1000 kB\nNode 1 Active(file): 20 kB\nNode 1 Inactive(file): 3 kB\n"}});
  EXPECT_EQ(available_memory({}, system.root()), 64000 * 1024);
  EXPECT_EQ(available_memory(std::array{1}, system.root()), 1023 * 1024);
  EXPECT_EQ(core_quota(system.root()), std::nullopt);
}

TEST(MappedFileDeathTest, NamesAFileThatShrinksWhileItIsRead) {
  const TempFolder folder;
  const std::filesystem::path path = folder.write("model.safetensors", std::string(1 << 20, 'x'));
  const MappedFile file(path);
  std::filesystem::resize_file(path, 10);
  EXPECT_EXIT(std::exit(file.text().back()), ::testing::ExitedWithCode(1), "model.safetensors was cut short");
}

}  // namespace
}  // namespace nibble::testing

#include <cstdlib>
#include <thread>

#include "backend/cuda/kernels/gemm/gemm_ring.h"
#include "backend/cuda/layout.h"
#include "backend/cuda/loader.h"
#include "backend/rig.h"
#include "parallel/thread_communicator.h"
#include "support/errors.h"

// What the CUDA backend promises beyond the contract of every backend.
namespace nibble::testing {
namespace {

const Target kGpu = {DeviceKind::cuda, Precision::fast};

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() != 0) return;
    if (std::getenv("NIBBLE_REQUIRE_GPU") != nullptr) FAIL() << "there is no GPU";
    GTEST_SKIP() << "there is no GPU";
  }
};

TEST(CudaLayout, GivesEveryCodeOfAUnitItsOwnBits) {
  for (const CodeKind codes : {CodeKind::int4, CodeKind::fp4, CodeKind::int8, CodeKind::bf16, CodeKind::f32}) {
    const uint32_t ones = ~0U >> (32 - code_bits(codes));
    std::vector<uint32_t> used(cuda::unit_code_bytes(codes) / 4);
    for (int row = 0; row < cuda::kTileRows; ++row) {
      for (int col = 0; col < cuda::unit_cols(codes); ++col) {
        const cuda::FragmentPlace place = cuda::fragment_place(row, col);
        ASSERT_EQ(std::pair(place.row(), place.col()), std::pair(row, col));
        uint32_t& word = used.at(cuda::word_offset(place.lane, cuda::code_word(codes, place)) / 4);
        const uint32_t bits = cuda::place_code(codes, place, ones);
        ASSERT_EQ(word & bits, 0);
        word |= bits;
        const uint32_t code = (row * 131 + col) * 0x9E3779B1 & ones;
        ASSERT_EQ(cuda::extract_code(codes, place, cuda::place_code(codes, place, code) | ~bits), code);
      }
    }
    EXPECT_EQ(used, std::vector(used.size(), ~0U));
  }
}

// That is what a block may have on sm_86, sm_89 and sm_120.
TEST(CudaLayout, LeavesEveryProductTwoStagesIn99KB) {
  constexpr int kSharedBytes = 99 * 1024;
  const auto ring_for = [](const Format& format) {
    const cuda::StageContents contents{2 * cuda::unit_cols(format.codes),
                                       cuda::unit_layout(MatrixSpec{format, 512, 2048}.encoding(kGpu)).bytes};
    return cuda::GemmRing(false, contents, cuda::fit_tile_rows(false, contents, 64, kSharedBytes), kSharedBytes);
  };
  for (int codes = 0; codes <= static_cast<int>(CodeKind::f32); ++codes) {
    for (const Format& format : all_formats(static_cast<CodeKind>(codes))) {
      // Its weights alone take two thirds.
      EXPECT_GE(ring_for(format).stages, format.codes == CodeKind::f32 ? 1 : 2) << MatrixSpec{format}.name();
      EXPECT_LE(ring_for(format).bytes(), kSharedBytes);
    }
  }
  EXPECT_EQ(ring_for(kInt8).weights_at, 64 * 256);
}

TEST(CudaCosts, KeepWeightsAsSmallAsTheyAreStored) {
  for (const Format& format : {kGptq, kAwq, kInt8, kMxfp4, kNvfp4, kFp8, kNf4, kBf16}) {
    const Encoding encoding = MatrixSpec{format, 512, 2048}.encoding(kGpu);
    EXPECT_EQ(cuda_costs(Precision::fast)->matrix_bytes(encoding), encoding.rows * encoding.bytes_per_row());
  }
}

TEST(CudaLoader, SaysWhyAGpuCannotBeUsed) {
  ThreadPool pool(1);
  EXPECT_TRUE(fails_with([&] { open_cuda_backend({.pool = &pool, .gpu = 999}); },
                         {cuda_device_count() != 0 ? "there is no GPU 999" : "--device cpu"}));
}

// In steps whose shapes recur, as those that a graph replays do.
void check_sums(Communicator& comm) {
  constexpr int kWidth = 40;
  Rig rig(kGpu, 130, &comm);
  std::vector<float> table(size_t{Rig::kTokens} * kWidth);
  for (size_t index = 0; index < table.size(); ++index) table[index] = static_cast<float>(index * (comm.rank() + 1));
  const Feed values = rig.feed(table, kWidth);
  rig.add(AllReduceOp{values.buffer});
  for (const int rows : {1, 7, 130, 1, 7, 1, 7}) {
    const Step step = rig.random_step(rows);
    rig->forward(step);
    std::vector<float> expected;
    for (const int32_t token : step.tokens) {
      for (int col = 0; col < kWidth; ++col) {
        const int factor = comm.size() * (comm.size() + 1) / 2;
        expected.push_back(static_cast<float>((token * kWidth + col) * factor));
      }
    }
    EXPECT_EQ(rig.read(values).values, expected) << rows << " rows on rank " << comm.rank();
  }
}

TEST_F(Gpu, SumsRanksThatShareIt) {
  const std::vector<std::unique_ptr<Communicator>> comms = make_thread_communicators(3);
  std::vector<std::jthread> ranks;
  for (const std::unique_ptr<Communicator>& comm : comms) ranks.emplace_back([&comm] { check_sums(*comm); });
}

TEST_F(Gpu, SumsOneRankThroughNccl) {
  try {
    check_sums(*make_thread_communicators(1)[0]);
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with("several GPUs need NCCL")) GTEST_SKIP() << error.what();
    throw;
  }
}

}  // namespace
}  // namespace nibble::testing

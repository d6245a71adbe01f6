#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "backend/vulkan/device/gpu.h"

namespace nibble::vulkan {

// A driver resets a GPU that spends a few seconds on one submission. A weak one does so many multiply-adds in a tenth.
inline constexpr int64_t kMaxSubmittedWork = int64_t{1} << 36;
// Cooperative matrices do at least so many in the time of one.
inline constexpr int kMatrixSpeed = 4;

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
};

enum class Order : uint8_t {
  after,   // all earlier commands
  beside,  // the last command, of which it touches nothing that either writes
};

// A recording, which can be submitted again if it is `replayed`. It puts the barriers between its commands, and cuts
// them into several submissions where they are long or wait for the host. Vulkan gets them only when they are
// enqueued, so that all their new shaders compile at once.
class Commands {
 public:
  explicit Commands(Gpu& gpu, bool replayed = false) : gpu_(gpu), replayed_(replayed) {}
  ~Commands();
  Commands(const Commands&) = delete;
  Commands& operator=(const Commands&) = delete;

  template <class Args>
  void dispatch(const Kernel& kernel, Grid grid, const Args& args, Order order = Order::after) {
    static_assert(sizeof(Args) <= kMaxPushBytes);
    dispatch_bytes(kernel, grid, std::as_bytes(std::span(&args, 1)), order);
  }
  void copy(const Place& to, const Place& from, int64_t bytes, Order order = Order::after);
  void clear(const Place& place, int64_t bytes);
  // It runs when the commands before it have, and those after it wait for it.
  void call_on_host(std::function<void()> call);
  // Announces the multiply-adds of the next dispatch.
  void spend(int64_t work);

  // Leaves the last part for the next Gpu::submit().
  void enqueue();
  Ticket submit() {
    enqueue();
    return gpu_.submit();
  }

 private:
  struct Dispatch {
    const Pipeline* pipeline = nullptr;
    Grid grid;
    std::array<std::byte, kMaxPushBytes> args{};
    size_t args_bytes = 0;
  };

  struct Transfer {
    Place to;
    Place from;  // or none, for zeros
    int64_t bytes = 0;
  };

  struct Command {
    std::variant<Dispatch, Transfer> work;
    Order order = Order::after;
  };

  struct Part {
    std::vector<Command> commands;
    int64_t work = 0;
    std::function<void()> then;
    VkCommandBuffer encoded = VK_NULL_HANDLE;
  };

  void dispatch_bytes(const Kernel& kernel, Grid grid, std::span<const std::byte> args, Order order);
  void encode(Part& part);

  Gpu& gpu_;
  bool replayed_;
  std::vector<Part> parts_{1};
};

}  // namespace nibble::vulkan

// Times our kernel and PyTorch's on a program's own calls, in turns, without ever waiting for a GPU.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace convprim {

enum Side { kOurs, kTheirs };

// Where a call's work goes.
struct Place {
  bool is_cuda;
  int device_index;
  uintptr_t stream;

  bool is_capturing() const;
};

// One timed call. It starts when it is made.
class Lap {
 public:
  explicit Lap(const Place& place);
  Lap(const Lap&) = delete;
  ~Lap();

  void stop();
  // The longer of the host's time and the GPU's, since a step may wait for either. Nothing while the GPU is still at
  // it, and infinity if the driver failed.
  std::optional<double> seconds();

 private:
  const Place place_;
  void *start_event_ = nullptr, *stop_event_ = nullptr;
  std::chrono::steady_clock::time_point start_;
  double host_seconds_ = 0;
  std::optional<double> seconds_;
};

class Trial {
 public:
  // The side to time next, if more laps are wanted.
  std::optional<Side> next() const;
  void add(Side side, std::unique_ptr<Lap> lap) { laps_[side].push_back(std::move(lap)); }
  // The winner, once the finished laps show one. Each side's best time goes to `best`.
  std::optional<Side> judge(double (&best)[2]);

 private:
  std::vector<std::unique_ptr<Lap>> laps_[2];
};

}  // namespace convprim

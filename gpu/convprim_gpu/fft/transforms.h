// A batch of cuFFT's transforms, in place. Threads may share one, each with its own stream and work area.
#pragma once

#include <mutex>

#include "convprim_gpu/runtime/driver.h"

namespace convprim {

class Transforms {
 public:
  enum Direction { kForward = -1, kInverse = 1 };

  Transforms(void* context, void* library, int type, int rank, const int64_t* lengths, int64_t batch,
             int64_t work_bytes);
  ~Transforms();

  void run(Direction direction, void* values, void* work, cp_stream stream);

 private:
  // A function of cuFFT that throws if it fails.
  class Function {
   public:
    Function(void* library, const char* name);
    template <class... Arguments>
    void operator()(Arguments... arguments) const;

   private:
    const char* name_;
    void* address_;
  };

  void* const context_;
  const Function set_stream_, set_work_area_, execute_, destroy_;
  int handle_ = 0;
  std::mutex in_use_;
};

}  // namespace convprim

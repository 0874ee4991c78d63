// Launches cuda:filter.
#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/runtime/weights.h"

namespace convprim {

void run_filter(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const int64_t* tiles = plan.filter.tiles;
  FilterParams p{plain_params(g, call.x(), call.y(), weights_for(plan, call, stream)),
                 {divisor(tiles[0]), divisor(tiles[1]), divisor(tiles[2])},
                 divisor(g.groups)};
  Epilogue epilogue(call, g.groups, 1);
  launch(plan.filter.sums, g.batch * g.groups * volume(tiles), kFilterThreads, 0, stream, p, epilogue);
}

}  // namespace convprim

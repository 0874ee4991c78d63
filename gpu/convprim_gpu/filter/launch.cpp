// Launches cuda:filter.
#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/filter/params.h"

using namespace convprim;

static void run(const CudaCall& call) {
  FilterParams p = conf_of<FilterParams>(call.plan);
  p.plain = plain_params(call.problem.geometry, call.x(), call.y(), call.weights());
  Epilogue epilogue(call, p.channels.divisor, 1);
  call.launch_sums(p, epilogue);
}

extern "C" CP_EXPORT const cp_launcher cp_cuda_filter{.run = run};

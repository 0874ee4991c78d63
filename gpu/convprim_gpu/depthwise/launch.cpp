// Launches cuda:depthwise.
#include "convprim_gpu/depthwise/params.h"
#include "convprim_gpu/hopper/box_launch.h"

using namespace convprim;

static void run(const CudaCall& call) { run_over_boxes(call, conf_of<BoxConf>(call.plan)); }

extern "C" CP_EXPORT const cp_launcher cp_cuda_depthwise{.run = run};

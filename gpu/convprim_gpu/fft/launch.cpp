// Launches cuda:fft.
#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/fft/params.h"
#include "convprim_gpu/fft/transforms.h"

using namespace convprim;

static void run(const CudaCall& call) {
  const FftPlan& plan = conf_of<FftPlan>(call.plan);
  const cp_geometry& g = call.problem.geometry;
  FftParams p = plan.params;
  if (!p.units) return;
  p.plain = plain_params(g, call.x(), call.y(), call.weights());
  p.filters = call.region<char>(plan.spectra), p.values = p.filters + plan.filter_bytes;
  Epilogue epilogue(call, g.groups * g.y_channels, 1);
  const auto step = [&](void* kernel, int64_t count, const Divisor& parts, auto&... more) {
    launch(kernel, {count * parts.divisor, kFftThreads}, call.stream, p, more...);
  };
  const auto transform = [&](void* transforms, Transforms::Direction direction, void* values) {
    static_cast<Transforms*>(transforms)->run(direction, values, call.region<char>(plan.work), call.stream);
  };

  step(plan.fill_filters, g.groups * g.y_channels * g.x_channels, p.room_parts);
  for (p.first_unit = 0; p.first_unit < p.units; p.first_unit += p.chunk) {
    const int64_t units = lesser(p.chunk, p.units - p.first_unit);
    step(plan.fill_blocks, p.chunk * g.x_channels, p.room_parts);
    transform(p.first_unit ? plan.forward : plan.first, Transforms::kForward, p.first_unit ? p.values : p.filters);
    step(plan.multiply, p.chunk, p.spectrum_parts);
    transform(plan.inverse, Transforms::kInverse, p.values);
    step(call.plan.sums, units * g.y_channels, p.kept_parts, epilogue);
  }
}

extern "C" CP_EXPORT const cp_launcher cp_cuda_fft{.run = run};

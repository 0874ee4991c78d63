// Launches cuda:depthwise and cuda:narrow.
#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/hopper/tma_image.h"
#include "convprim_gpu/runtime/weights.h"

namespace convprim {
namespace {

constexpr int kSpatialAxes = 3;

// A row of the box starts `windows[i].step` pixels after the last, or along w at the next entry of a strip.
BoxLoad box_load(const cp_box_load& load, int64_t element_bytes, int place, const cp_window (&windows)[3]) {
  const int pixel = int(load.line_channels * element_bytes), line = load.extents[2] * pixel,
            plane = load.extents[1] * line;
  return {load.slice_channels,
          place,
          load.extents[0] * plane,
          {windows[0].step * plane, windows[1].step * line, windows[2].step / load.strips * pixel}};
}

BoxParams make_params(const cp_cuda_plan& plan, const Tensor& x, const Tensor& y, const Tensor& weights) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_boxes_conf& conf = plan.boxes;
  const auto [outputs, out_size] = output_side(plan.problem);
  const int64_t element_bytes = size_of(plan.problem.slots[CP_SRC].dtype);
  BoxParams p{};
  p.plain = plain_params(g, x, y, weights);
  p.image = box_load(conf.image_load, element_bytes, 0, conf.windows);
  p.slices = divisor(conf.slices);
  p.depth_taps = divisor(conf.depth_taps);
  p.batch = int(g.batch);
  p.box[0] = p.job_count = conf.box[0];
  p.box_count = int(ceil_div(g.batch, conf.box[0]));
  for (int i = 0; i < 3; ++i) {
    p.box[1 + i] = conf.box[1 + i];
    p.rows[i] = conf.windows[i].rows;
    p.step[i] = conf.windows[i].step;
    p.first[i] = conf.windows[i].first;
    p.out_size[i] = int(out_size[i]);
    p.boxes[i] = divisor(ceil_div(p.rows[i], p.box[1 + i]));
    p.jobs[i] = small_divisor(int(ceil_div(p.box[1 + i], conf.job[i])));
    p.box_count *= p.boxes[i].divisor;
    p.job_count *= p.jobs[i].divisor;
  }
  p.depth_dilation = int(g.dilation[0]);
  p.out_channels = int(g.groups * outputs);
  p.splits = conf.splits;
  p.teams = conf.teams;
  p.stages = conf.stages;
  p.stage_bytes = conf.stage_bytes;
  p.strips = conf.image_load.strips;
  p.strip_bytes = conf.image_load.strip_bytes;
  p.loaded_bytes = p.strips * conf.box[0] * p.image.sample_pitch;
  p.line_pitch = p.image.row_pitch[1] / p.step[1];
  p.bundle_outputs = conf.bundle_outputs;
  p.group_outputs = divisor(outputs);
  return p;
}

TapTable tap_table(const cp_cuda_plan& plan, const BoxParams& p) {
  const cp_geometry& g = plan.problem.geometry;
  const bool backward = plan.problem.pass == CP_BACKWARD_DATA;
  TapTable table{};
  table.count = int(volume(g.taps));
  table.phase_count = backward ? int(volume(g.stride)) : 1;
  // Along each axis: the phase that a tap serves, and how far into the window it reads.
  int phase_of[3][kMostTaps], place_of[3][kMostTaps];
  for (int i = 0; i < 3; ++i) {
    const int phases = backward ? int(g.stride[i]) : 1, strips = i == 2 ? p.strips : 1;
    const int pixel_pitch = p.image.row_pitch[i] * strips / p.step[i];
    table.phases[i] = small_divisor(phases);
    for (int tap = 0; tap < g.taps[i]; ++tap) {
      const int reach = int(tap * g.dilation[i]), back = int(g.pad[i]) - p.first[i] * phases - reach;
      const int entry = backward ? int(ceil_div(back, phases)) : reach;
      phase_of[i][tap] = backward ? entry * phases - back : 0;
      place_of[i][tap] = entry % strips * p.strip_bytes + entry / strips * pixel_pitch;
    }
  }
  const auto for_each_tap = [&](const auto& body) {
    for (int d = 0; d < g.taps[0]; ++d) {
      for (int h = 0; h < g.taps[1]; ++h) {
        const int first_phase = (phase_of[0][d] * table.phases[1].divisor + phase_of[1][h]) * table.phases[2].divisor;
        for (int w = 0; w < g.taps[2]; ++w) body(first_phase + phase_of[2][w], d, h, w);
      }
    }
  };
  int next[kMostPhases] = {};
  for_each_tap([&](int phase, int, int, int) { ++table.phase_starts[phase + 1]; });
  for (int phase = 0; phase < table.phase_count; ++phase) {
    table.phase_starts[phase + 1] += next[phase] = table.phase_starts[phase];
  }
  for_each_tap([&](int phase, int d, int h, int w) {
    const int entry = next[phase]++;
    table.places[entry] = place_of[0][d] + place_of[1][h] + place_of[2][w];
    table.filter_taps[entry][0] = d, table.filter_taps[entry][1] = h, table.filter_taps[entry][2] = w;
  });
  return table;
}

class Launcher {
 public:
  Launcher(const cp_cuda_plan& plan, const Call& call, cp_stream stream) : plan_(plan), call_(call), stream_(stream) {}

  // `more` are the kernel's parameters between `p` and the epilogue.
  template <class... More>
  void run_image_pass(BoxParams& p, More&... more) const {
    const bool backward = plan_.problem.pass == CP_BACKWARD_DATA;
    const Image& out = backward ? x_ : y_;
    TensorMap map = map_of(backward ? y_ : x_, conf_.image_load);
    const bool staged = out.channels() > 1 && !on_device(out.tensor, conf_.out_vector).takes_vectors;
    const Tensor target = staged ? out.in_scratch(call_) : out.tensor;
    p.out = on_device(target);
    p.out_pitch[0] = target.stride[kHeight] * out.bytes(), p.out_pitch[1] = target.stride[kWidth] * out.bytes();
    Epilogue epilogue(call_, p.out_channels, conf_.out_vector);
    run(map, p, more..., epilogue);
    if (staged) out.copy(target, out.tensor, stream_);
  }

  void run_weights_pass() const {
    BoxParams p = make_params(plan_, x_.tensor, y_.tensor, call_.tensor(CP_WEIGHTS));
    const cp_window each_pixel[3] = {{0, 1, 0}, {0, 1, 0}, {0, 1, 0}};
    p.y = box_load(conf_.y_load, y_.bytes(), p.strips * p.strip_bytes, each_pixel);
    p.loaded_bytes += conf_.box[0] * p.y.sample_pitch;
    p.part_pitch = part_pitch(g_);
    p.partials = call_.region<float>(conf_.partials);
    TensorMap x_map = map_of(x_, conf_.image_load), y_map = map_of(y_, conf_.y_load);
    run(x_map, y_map, p);
    run_weights_reduce(conf_.reduce, call_, p.partials, conf_.splits, stream_);
  }

 private:
  const cp_cuda_plan& plan_;
  const Call& call_;
  const cp_stream stream_;
  const cp_geometry& g_ = plan_.problem.geometry;
  const cp_boxes_conf& conf_ = plan_.boxes;
  const Image x_{plan_, call_.x(), g_.x_channels, g_.x_size, kSpatialAxes, conf_.x};
  const Image y_{plan_, call_.y(), g_.y_channels, g_.y_size, kSpatialAxes, conf_.y};

  TensorMap map_of(const Image& image, const cp_box_load& load) const {
    return box_map(image.for_reading(call_, stream_), {image.bytes(), load.line_channels, 0},
                   {load.extents[2], load.extents[1], load.extents[0], conf_.box[0]}, load.strips,
                   plan_.impl == CP_NARROW);
  }

  template <class... Params>
  void run(Params&... params) const {
    launch(conf_.sums, int64_t(conf_.slices) * conf_.depth_taps * conf_.splits, conf_.threads, conf_.shared_bytes,
           stream_, params...);
  }
};

}  // namespace

void run_depthwise(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const Launcher launcher(plan, call, stream);
  if (plan.problem.pass == CP_BACKWARD_WEIGHTS) return launcher.run_weights_pass();
  BoxParams p = make_params(plan, call.x(), call.y(), weights_for(plan, call, stream));
  launcher.run_image_pass(p);
}

void derive_narrow_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream) {
  const cp_boxes_conf& conf = plan.boxes;
  BoxParams p = make_params(plan, {}, {}, weights);
  p.weights = target;
  TapTable taps = tap_table(plan, p);
  launch(plan.derive, int64_t(conf.slices) * taps.count,
         conf.bundle_columns * conf.image_load.line_channels / kPieceValues, 0, stream, p, taps);
}

void run_narrow(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const Launcher launcher(plan, call, stream);
  if (plan.problem.pass == CP_BACKWARD_WEIGHTS) return launcher.run_weights_pass();
  const Tensor weights = weights_for(plan, call, stream);
  BoxParams p = make_params(plan, call.x(), call.y(), weights);
  p.weights = derived_weights_for(plan, call, weights, stream);
  TapTable taps = tap_table(plan, p);
  launcher.run_image_pass(p, taps);
}

}  // namespace convprim

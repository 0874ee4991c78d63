#include "convprim/interop/torch/native/layers.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "convprim/interop/torch/native/python.h"

namespace convprim {
namespace {

constexpr size_t kLayersBetweenSweeps = 4096;
// Planning costs as much as many calls. So where one convolution meets n shapes, a shape must come this often times n.
constexpr int64_t kCallsPerShape = 2;

using Layers = std::vector<std::shared_ptr<Layer>>;

std::string_view bytes_of(const cpt_call& call) { return {reinterpret_cast<const char*>(&call), sizeof call}; }

// The same for calls that differ only in the size of their images.
size_t family_of(cpt_call call) {
  for (const cpt_slot slot : {CPT_INPUT, CPT_OUTPUT, CPT_RESIDUAL}) call.tensors[slot].layout = {};
  return std::hash<std::string_view>()(bytes_of(call));
}

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string_view, std::shared_ptr<Layer>> layers;  // by the bytes of their own calls
  std::unordered_map<size_t, int64_t> family_sizes;
  size_t next_sweep = kLayersBetweenSweeps;
  int64_t preparing = 0;

  void set_state(Layer& layer, cpt_state state) {
    preparing += (state == CPT_PREPARING) - (layer.state == CPT_PREPARING);
    layer.state = state;
  }

  // A layer that dies tells Python, so the caller lets the result go only after the lock.
  template <class Predicate>
  Layers remove_if(const Predicate& goes) {
    Layers removed;
    for (auto at = layers.begin(); at != layers.end();) {
      Layer& layer = *at->second;
      if (layer.state == CPT_PREPARING || !goes(layer)) {
        ++at;
        continue;
      }
      if (const size_t family = family_of(layer.call); --family_sizes[family] == 0) family_sizes.erase(family);
      removed.push_back(at->second);
      at = layers.erase(at);
    }
    return removed;
  }
};

// Never destroyed, as threads may convolve until the process ends.
Table& table = *new Table;

// A forked child has none of the threads that were preparing.
void resume_in_child() {
  for (const auto& [_, layer] : table.layers) {
    if (layer->state == CPT_PREPARING) table.set_state(*layer, CPT_RARE);
  }
  table.mutex.unlock();
}
const int fork_handlers = pthread_atfork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); }, resume_in_child);

// Moves a layer on that is not decided yet, and gives what Python must hear of it.
std::optional<cpt_event> advance(Layer& layer, Turn& turn) {
  if (layer.state == CPT_RARE && layer.call_count >= kCallsPerShape * table.family_sizes[family_of(layer.call)]) {
    table.set_state(layer, CPT_PREPARING);
    layer.is_known_to_python = true;
    return CPT_PLAN_LATER;
  }
  // Planning and compiling would disturb the clock.
  if (layer.state != CPT_ON_TRIAL || table.preparing) return {};
  double best[2];
  if (const std::optional<Side> winner = layer.trial.judge(best)) {
    layer.our_seconds = best[kOurs], layer.their_seconds = best[kTheirs];
    layer.trial = {};
    table.set_state(layer, winner == kOurs ? CPT_OURS : CPT_THEIRS);
    return CPT_DECIDED;
  }
  if (const std::optional<Side> side = layer.trial.next()) turn.side = *side, turn.is_timed = true;
  return {};
}

}  // namespace

Layer::Layer(const cpt_call& own) : cpt_layer{} {
  static std::atomic<int64_t> last_id{0};
  id = ++last_id, call_count = 1, call = own;
  state = own.is_deterministic ? CPT_THEIRS : CPT_RARE;
}

Layer::~Layer() {
  if (is_known_to_python) tell_python(CPT_DROPPED, *this);
}

Turn take_turn(const cpt_call& call, bool is_capturing) {
  Turn turn;
  std::unique_lock lock(table.mutex);
  const auto found = table.layers.find(bytes_of(call));
  if (found == table.layers.end()) return turn;
  Layer& layer = *(turn.layer = found->second);
  ++layer.call_count, layer.is_in_use = true;
  const std::optional<cpt_event> event = is_capturing ? std::nullopt : advance(layer, turn);
  if (layer.state == CPT_OURS) turn.side = kOurs, layer.is_captured |= is_capturing;
  if (!event) return turn;

  cpt_layer snapshot = layer;
  lock.unlock();
  if (!tell_python(*event, snapshot)) {
    lock.lock();
    if (layer.state == CPT_PREPARING) table.set_state(layer, CPT_RARE);
  }
  return turn;
}

void add_layer(const std::shared_ptr<Layer>& layer) {
  Layers removed;
  const std::lock_guard lock(table.mutex);
  if (table.layers.size() >= table.next_sweep) {
    removed = table.remove_if([](Layer& old) { return !std::exchange(old.is_in_use, false) && !old.is_captured; });
    table.next_sweep = table.layers.size() + kLayersBetweenSweeps;
  }
  // Another thread may have added its twin meanwhile.
  if (table.layers.emplace(bytes_of(layer->call), layer).second) ++table.family_sizes[family_of(layer->call)];
}

void add_lap(const Turn& turn, std::unique_ptr<Lap> lap) {
  const std::lock_guard lock(table.mutex);
  if (turn.layer->state == CPT_ON_TRIAL) turn.layer->trial.add(turn.side, std::move(lap));
}

void mark_short_of_memory(Layer& layer) {
  const std::lock_guard lock(table.mutex);
  table.set_state(layer, CPT_SHORT_OF_MEMORY);
}

}  // namespace convprim

using namespace convprim;

int cpt_install(const cpt_layer* prepared) {
  const std::lock_guard lock(table.mutex);
  const auto found = table.layers.find(bytes_of(prepared->call));
  if (found == table.layers.end() || found->second->id != prepared->id) return false;
  Layer& layer = *found->second;
  if (layer.state != CPT_PREPARING) return false;
  layer.plan = prepared->plan, layer.our_seconds = prepared->our_seconds, layer.their_seconds = prepared->their_seconds;
  table.set_state(layer, prepared->state);
  return true;
}

void cpt_drop(uintptr_t frozen_weight) {
  Layers removed;
  const std::lock_guard lock(table.mutex);
  removed = table.remove_if([&](const Layer& layer) {
    return frozen_weight ? layer.call.frozen_weight == frozen_weight : !layer.is_captured;
  });
}

int64_t cpt_list(cpt_layer* layers, int64_t room) {
  const std::lock_guard lock(table.mutex);
  for (const auto& [_, layer] : table.layers) {
    if (room-- > 0) *layers++ = *layer;
  }
  return table.layers.size();
}

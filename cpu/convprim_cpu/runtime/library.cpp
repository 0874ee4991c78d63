// Runs a plan.
#include "convprim_cpu/runtime/library.h"

#include "convprim_cpu/runtime/float_mode.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/runtime/thread_pool.h"

using namespace convprim;

static const Kernel& table(const void* symbol) { return *static_cast<const Kernel*>(symbol); }

static void run(const cp_cpu_plan& plan, const Call& call) {
  const DefaultFloatMode mode;
  if (plan.bias_kernel) table(plan.bias_kernel).run(&plan, call);
  table(plan.kernel).run(plan.kernel_conf, call);
}

template <class Work>
static cp_status interruptibly(const Work& work) try {
  const SignalWatch watch;
  work();
  return CP_OK;
} catch (const Interrupted&) {
  return CP_INTERRUPTED;
}

void cp_cpu_pack(const cp_cpu_plan* plan, void* weights, const cp_access* access, void* packed) {
  const DefaultFloatMode mode;
  const Tensor plain = make_tensor(plan->problem, CP_WEIGHTS, weights, *access);
  table(plan->kernel).pack(plan->kernel_conf, plan->problem, plain, packed);
}

cp_status cp_cpu_execute(const cp_cpu_plan* plan, const cp_access* access, void* const* data, int packed, void* scratch,
                         int64_t scratch_bytes, uintptr_t) {
  const Call call(plan->problem, data, access, packed, scratch);
  if (!access && !call.dense_arrays_are_sound(1, scratch_bytes)) return CP_NEEDS_CHECKS;
  return interruptibly([&] { run(*plan, call); });
}

cp_status cp_cpu_run(const void* kernel, void* job, int most_threads) {
  return interruptibly([&] {
    const DefaultFloatMode mode;
    reinterpret_cast<void (*)(void*, int)>(const_cast<void*>(kernel))(job, lesser(most_threads, cp_cpu_get_threads()));
  });
}

const char* cp_cpu_enter(const cp_entry_point* entry, void* const* arrays, void* scratch, uintptr_t threads) {
  return enter<cp_cpu_plan>(*entry, arrays, scratch, 1, [&](const cp_cpu_plan& plan, const Call& call) {
    const BorrowedThreads borrowed(reinterpret_cast<const cp_threads*>(threads));
    run(plan, call);
    return nullptr;
  });
}

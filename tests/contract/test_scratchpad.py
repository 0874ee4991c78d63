import gc
import sys

import numpy as np
import pytest
from helpers import CPU_AND_CUDA, assert_results_close, check_against_reference, random, run_python

import convprim
from convprim import ConvDesc, Primitive, Spec, testing
from convprim._transfer import to_numpy
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases, random_inputs
from convprim.cli.repertoires import describe_on
from convprim_conf.problem import PASSES
from convprim_conf.runtime import Block, scratchpad
from convprim_conf.runtime.allocator import MAX_POOLS, Allocator, Pool, _with_headroom
from convprim_cpu.runtime.device import HOST
from convprim_gpu.runtime.device import open_device

LAYER = Case("layer", False, (2, 40, 13, 12), (56, 40, 3, 3), {"padding": 1})
POINTWISE = Case("pointwise", False, (2, 40, 13, 12), (56, 40, 1, 1))


def held_bytes(allocator):
    return sum(block.nbytes for pool in allocator.pools.values() for block in pool.idle)


def test_regions_are_aligned_disjoint_and_tiered():
    scratch = scratchpad.book({"a": 1, "empty": 0, "b": 200}, unpacked={"w": 128}, strided={"s": 5})
    assert scratch.regions == (("a", 0, 1, 0), ("b", 128, 200, 0), ("w", 384, 128, 0), ("s", 512, 5, 0))
    assert (scratch.packed_bytes, scratch.nbytes, scratch.strided_bytes) == (512, 640, 768)
    assert scratchpad.book({}).nbytes == 0


def test_copies_of_regions_lie_side_by_side_with_a_gap_after_each():
    each = scratchpad.Copies(3, gap=1024)
    scratch = scratchpad.book({"a": each.of(1), "shared": 5, "empty": each.of(0), "b": each.of(200)})
    assert scratch.regions == (("a", 0, 1, 1408), ("b", 128, 200, 1408), ("shared", 3 * 1408, 5, 0))
    assert scratchpad.book({"a": each.of(1)}).nbytes == 3 * 128 + 2 * 1024 + scratchpad.ALIGNMENT


def test_the_allocator_reuses_grows_and_bounds_its_blocks():
    sizes = []
    allocator = Allocator(lambda nbytes: sizes.append(nbytes) or Block(object(), nbytes))
    for nbytes in (1000, 10, 1 << 20, 1000):
        allocator.pool("queue").give_back(allocator.pool("queue").take(nbytes))
    assert sizes == [1 << 16, 1 << 20]
    for queue in range(100):
        allocator.pool(queue).give_back(allocator.pool(queue).take(1))
    assert held_bytes(allocator) == MAX_POOLS << 16
    allocator.clear()
    assert held_bytes(allocator) == 0


def test_a_block_is_lent_to_one_borrower_at_a_time_and_only_on_its_own_queue():
    allocator = Allocator(lambda nbytes: Block(object(), nbytes))
    with allocator.pool("stream").borrow(8) as outer, allocator.pool("stream").borrow(8) as inner:
        assert outer is not inner
    assert allocator.pool("other").take(8).pointer not in (outer, inner)
    assert allocator.pool("stream").take(8).pointer is outer


def test_interrupts_leave_no_lock_held():
    script = """
        import concurrent.futures, signal, numpy as np, convprim
        other = concurrent.futures.ThreadPoolExecutor(1)
        x, w = np.ones((1, 8, 9), np.float32), np.ones((8, 8, 3), np.float32)
        convprim.conv(x, w), convprim.conv(x.astype(">f4"), w)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for trial in range(1500):
            src = x.astype(">f4") if trial % 2 else x
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + trial * 1e-7)
                while True:
                    convprim.conv(src, w)
            except KeyboardInterrupt as interrupt:
                kept = interrupt  # as a notebook does, with its frames
                assert other.submit(convprim.conv, src, w).result().min() == 24
        print("done")
    """
    done = run_python(script)
    assert done.stdout == "done\n", done.stderr


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_a_dirty_buffer_of_exactly_that_size_is_enough(impl, takes, dtype, xp, layout):
    guard = 4096
    for case in (LAYER, POINTWISE):
        for pass_ in takes.passes:
            desc = describe_on(impl, case, pass_, dtype, layout, device=impl.partition(":")[0], bias=True)
            arrays, keywords = random_inputs(desc)
            memory = xp.asarray(np.full(desc.scratchpad_bytes + 2 * guard + 1, 0xFF, np.uint8))
            convprim.clear_cache()
            result = Primitive(desc).execute(*arrays, **keywords, scratchpad=memory[guard + 1 : -guard])
            assert held_bytes(desc._choice.winner.device.allocator) == 0
            assert_results_close(result, testing.reference(desc, *arrays, **keywords))
            memory = to_numpy("memory", memory)
            assert (memory[: guard + 1] == 0xFF).all() and (memory[-guard:] == 0xFF).all()


def test_any_byte_buffer_will_do_and_bad_ones_are_named():
    src, weights = random(1, 8, 40), random(8, 8, 3)
    primitive = Primitive(ConvDesc(src, weights))
    size, expected = primitive.desc.scratchpad_bytes, primitive.execute(src, weights)
    for buffer in (bytearray(size), memoryview(bytearray(size)), np.empty(size, np.float32)):
        assert (primitive.execute(src, weights, scratchpad=buffer) == expected).all()
    shared = np.zeros(size, np.float32)
    for buffer, message in (
        (bytearray(size - 1), f"has {size - 1} bytes but desc.scratchpad_bytes is {size}"),
        (bytes(size), "writable"),
        (np.empty(2 * size, np.uint8)[::2], "contiguous"),
        (size, "not a int"),
        (shared, "scratchpad overlaps src"),
    ):
        with pytest.raises(convprim.ArgumentError, match=message):
            primitive.execute(shared[: src.size].reshape(src.shape), weights, scratchpad=buffer)
    for keywords in {"scratchpad": shared}, {"out": shared[: expected.size].reshape(expected.shape)}:
        with pytest.raises(convprim.ArgumentError, match="overlaps src"):
            primitive.execute(shared[: 2 * src.size : 2].reshape(src.shape), weights, **keywords)


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
@pytest.mark.parametrize("limit", [1 << 20, 1 << 17, 1 << 14, 1 << 12])
def test_a_limit_picks_a_leaner_plan(backend, limit, eager_threads):
    for index, case in enumerate([LAYER, LAYER, POINTWISE, *random_cases(seed=limit, count=6)]):
        for pass_ in PASSES:
            keywords = {"bias": index < 3, "backend": backend, "scratchpad_limit": limit}
            desc = case.describe(pass_, ("float32", "float16")[index % 3 == 2], ("NCX", "NXC")[index % 2], **keywords)
            assert desc.scratchpad_bytes <= limit
            check_against_reference(desc, packed=index == 1)


def test_a_limit_that_nothing_meets_says_what_would(monkeypatch):
    monkeypatch.setenv("CONVPRIM_SCRATCHPAD_LIMIT", "16")
    with pytest.raises(convprim.UnsupportedError, match=r"cpu:im2col: needs at least \d+ bytes of scratch"):
        LAYER.describe("forward", "float32", "NCX")
    assert LAYER.describe("forward", "float32", "NCX", scratchpad_limit="1MiB").scratchpad_bytes <= 1 << 20


def test_clear_cache_frees_the_pool():
    convprim.conv(random(1, 8, 40), random(8, 8, 3))
    assert held_bytes(HOST.allocator) > 0
    convprim.clear_cache()
    assert held_bytes(HOST.allocator) == 0


def test_scratch_does_not_grow_with_the_im2col_matrix():
    desc = ConvDesc(Spec((1, 1, 800, 800, 800), "float32"), Spec((1, 1, 21, 21, 21), "float32"), impl="cpu:gemm")
    for one in (desc, desc.backward_data(), desc.backward_weights()):
        assert one.scratchpad_bytes < 16 << 20


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_10000_shapes_leave_memory_flat(backend, monkeypatch):
    monkeypatch.setenv("CONVPRIM_CACHE_CAPACITY", "50")
    ones, weights = np.ones((100, 1, 103), np.float32), np.ones((1, 1, 3), np.float32)
    device = HOST if backend == "cpu" else open_device("cuda:0")
    take, largest_request = Pool.take, 1

    def recording_take(pool, nbytes):
        nonlocal largest_request
        largest_request = max(largest_request, nbytes)
        return take(pool, nbytes)

    def held_after(batches):
        for batch in batches:
            for width in range(103, 3, -1):
                assert convprim.conv(ones[:batch, :, :width], weights, backend=backend).min() == 3
        gc.collect()
        # A smaller shape may get another implementation, which needs more scratch than any shape before it.
        spare_bytes = held_bytes(device.allocator) - _with_headroom(largest_request)
        return np.array([sys.getallocatedblocks(), len(gc.get_objects()), spare_bytes])

    monkeypatch.setattr(Pool, "take", recording_take)
    convprim.clear_cache()
    loaded = len(getattr(device, "_modules", ()))  # by earlier tests
    early = held_after(range(100, 90, -1))
    assert (held_after(range(90, 0, -1)) - early < 1000).all()
    assert len(getattr(device, "_modules", ())) - loaded < 1000

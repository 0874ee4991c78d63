"""Primitives as C functions, called as docs/interface.md declares them."""

import pickle
import re
import threading

import cffi
import numpy as np
import pytest
from helpers import ROOT, random

import convprim
from convprim import post, testing

ffi = cffi.FFI()
ffi.cdef(re.search(r"```c\n(.*?)```", (ROOT / "docs/interface.md").read_text(), re.DOTALL)[1])


def call(entry_point, arrays, where=0):
    """Gives None, or why it failed."""
    struct, scratch = ffi.cast("cp_entry_point*", entry_point.address), np.empty(entry_point.scratch_bytes, np.uint8)
    assert struct.scratch_bytes == entry_point.scratch_bytes
    failure = struct.run(
        struct, [ffi.cast("void*", one.ctypes.data) for one in arrays], ffi.from_buffer(scratch), where
    )
    return ffi.string(failure).decode() if failure else None


@pytest.mark.parametrize("impl_name", ["cpu:direct", "cpu:im2col", "cpu:reference"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_forward(impl_name, is_constant):
    src, weights, bias, skip = random(2, 8, 9, 9), random(16, 8, 3, 3), random(16), random(2, 16, 7, 7, seed=1)
    desc = convprim.ConvDesc(src, weights, bias, post_ops=[post.add("skip")], impl=impl_name)
    entry_point, dst = convprim.Primitive(desc).entry_point(weights if is_constant else None), np.empty_like(skip)
    assert call(entry_point, [src, weights, dst, bias, skip]) is None
    testing.assert_close(dst, testing.reference(desc, src, weights, bias, operands={"skip": skip}))
    assert "overlaps" in call(entry_point, [src, weights, src, bias, skip])


def test_backward():
    src, weights, bias, grad_dst = random(2, 8, 9), random(16, 8, 3), random(16), random(2, 16, 7)
    desc = convprim.ConvDesc(src, weights, bias)
    grad_src, grad_weights, grad_bias = map(np.empty_like, (src, weights, bias))
    data, filters = desc.backward_data(), desc.backward_weights()
    assert call(convprim.Primitive(data).entry_point(), [grad_src, weights, grad_dst]) is None
    assert call(convprim.Primitive(filters).entry_point(), [src, grad_weights, grad_dst, grad_bias]) is None
    testing.assert_close(grad_src, testing.reference(data, grad_dst, weights=weights))
    for pair in zip((grad_weights, grad_bias), testing.reference(filters, grad_dst, src=src), strict=True):
        testing.assert_close(*pair)


@pytest.mark.parametrize(("planned", "lent"), [(3, 3), (3, 2), (2, 5)])
def test_the_callers_threads_do_the_work(planned, lent, eager_threads):
    counts = []

    @ffi.callback("void(int, void(*)(int, void*), void*)")
    def run(workers, work, context):
        counts.append(workers)
        threads = [threading.Thread(target=work, args=(worker, context)) for worker in range(workers)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))

    convprim.set_num_threads(1)
    src, weights, dst = random(8, 8, 32, 32), random(16, 8, 3, 3), random(8, 16, 30, 30)
    desc, threads = convprim.ConvDesc(src, weights, threads=planned), ffi.new("cp_threads*", [lent, run])
    where = int(ffi.cast("uintptr_t", threads))
    assert call(convprim.Primitive(desc).entry_point(), [src, weights, dst], where) is None
    assert max(counts) == min(planned, lent)
    testing.assert_close(dst, testing.reference(desc, src, weights))


def test_a_descriptor_keeps_its_threads(eager_threads):
    desc = convprim.ConvDesc(random(8, 8, 32, 32), random(16, 8, 3, 3), threads=5)
    assert [one.conf.threads for one in (desc, desc.backward_data(), pickle.loads(pickle.dumps(desc)))] == [5] * 3
    assert b"threads" not in pickle.dumps(desc.replace(threads=None))
    with pytest.raises(convprim.ArgumentError, match="threads must be at least 1"):
        desc.replace(threads=0)

"""The samples of the CUDA implementations' records, and what they would load on a card that need not be here."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import convprim_gpu
from convprim import Quant, Stencil, post
from convprim.cli import benchdnn
from convprim_conf.planning import Gpu
from convprim_conf.runtime import ffi
from convprim_gpu import implementations, rates
from convprim_gpu.fft import cufft
from convprim_gpu.sm90.schedules import Schedule
from convprim_gpu.stencil import builder as stencil

BY_NAME = {one.name: one for one in implementations.ALL}
SAMPLES = [
    (one.name, sample, pass_) for one in BY_NAME.values() for sample in one.takes.samples for pass_ in sample.passes
]
_PACKAGE = Path(convprim_gpu.__file__).parent
KERNEL_FILES = {str(path.relative_to(_PACKAGE.parent)) for path in _PACKAGE.rglob("*.cu")}
_WINDOW = stencil.listing(Stencil.window([0, 1], [[1, 0], [2, 3]], 1, padding_mode="reflect")._terms, "float64")
_MEAN = stencil.listing(Stencil.mean(0, 1, 2)._terms, "float64")
STENCIL_SOURCES = [
    stencil.source(own, "B", "e", True, form, False)
    for own, form in ((_WINDOW, "rolled"), (_WINDOW, "unrolled"), (_MEAN, "checked"))
]


def describe(sample, pass_, impl):
    is_float = sample.dtype != "int8"
    own = {} if is_float else {"quant": Quant(src_zero_point=3, weights_zero_point=-2), "dst_dtype": "int32"}
    ops = [post.add("skip")] if is_float and pass_ == "forward" else []
    case = benchdnn.parse(sample.layer)
    return case.describe(pass_, sample.dtype, bias=is_float, post_ops=ops, impl=impl, **own, **sample.options)


def loaded_kernels(name, problem, conf, card):
    """(source, entry) for each, the convolution's own first."""
    loaded = []

    def function(source, entry, shared_bytes=0):
        loaded.append((source, entry))
        return ffi.NULL

    device = SimpleNamespace(function=function, facts=card, context=ffi.NULL, reorder_kernels=[{}])
    with mock.patch.object(cufft, "transforms", return_value=ffi.NULL):
        BY_NAME[name].build(problem, conf, device)
    return loaded


def kernel_file(source):
    return re.search(r'#include "(.+\.cu)"', source)[1]


def prefer(monkeypatch, key):
    def pick(self, choices, usual):
        return min(choices, key=lambda one: (key(one[0]) if isinstance(one[0], Schedule) else [], usual(one)))

    monkeypatch.setattr(Gpu, "pick", pick)


def change_rates(monkeypatch, **changes):
    monkeypatch.setitem(rates.BY_CAPABILITY, (9, 0), rates.H100._replace(**changes))

"""A sample of every kernel, for every card that it runs on. CI runs this with the oldest NVRTC and with the newest."""

import re

import pytest
from helpers import CARDS, H100, UNARY_POST_OPS, problem

import convprim
from convprim import post
from convprim._registry import IMPLEMENTATIONS
from convprim_conf.planning.machine import Gpu
from convprim_gpu.common import source as sources
from convprim_gpu.runtime import kernel_cache, nvrtc

T4 = Gpu("T4", (7, 5), 40, 65536, 1.59e9, 0.32e12)
V100 = Gpu("V100", (7, 0), 80, 98304, 1.53e9, 0.9e12)
BY_NAME = {one.name: one for one in IMPLEMENTATIONS}
CHAIN = [post.add("skip"), post.relu()]
DENSE, DEPTHWISE, NARROW = "mb8ic64ih14oc64kh3ph1", "g64ic64ih30oc64kh3ph1", "g8ic64ih30oc64kh3ph1"


def quantised():
    src, weights = convprim.Spec((1, 8, 9), "uint8"), convprim.Spec((8, 8, 3), "int8")
    return convprim.ConvDesc(src, weights, quant=convprim.Quant(), dst_dtype="uint8", post_ops=CHAIN)._problem


SAMPLES = [
    ("cuda:simt", sources.simt, problem(DENSE, dtype="bfloat16", post_ops=CHAIN)),
    ("cuda:simt", sources.simt, quantised()),
    ("cuda:simt", sources.simt, problem("ic8ih9oc8kh3", scatter_rows=9)),
    ("cuda:direct", sources.direct, problem("g4ic4ih30oc4kh3", post_ops=UNARY_POST_OPS)),
    ("cuda:direct", sources.direct, problem("g4ic4ih30oc4kh3", "backward_weights", "float16")),
    ("cuda:filter", sources.filter_planes, problem("ic1ih999oc1kh5ph2", layout="NCX", padding_mode="reflect")),
    ("cuda:sm80", sources.sm80, problem(DENSE, post_ops=CHAIN)),
    ("cuda:sm80", sources.sm80, problem(DENSE, "backward_weights", "float16")),
    ("cuda:sm90", sources.sm90, problem(DENSE, dtype="bfloat16", post_ops=CHAIN)),
    ("cuda:sm90", sources.sm90, problem(DENSE, "backward_data")),
    ("cuda:sm90", sources.sm90, problem(DENSE, "backward_weights", fpmath="tf32")),
    ("cuda:sm90", sources.sm90, quantised()),
    ("cuda:depthwise", sources.depthwise, problem(DEPTHWISE, post_ops=CHAIN)),
    ("cuda:depthwise", sources.depthwise, problem(DEPTHWISE, "backward_weights", "float16")),
    ("cuda:narrow", sources.narrow, problem(NARROW, dtype="bfloat16", post_ops=CHAIN)),
    ("cuda:narrow", sources.narrow, problem(NARROW, "backward_weights", "float16")),
]


def sample_sources(card):
    return [
        sources.REORDER,
        sources.bias_gradient(problem(DENSE, "backward_weights", "bfloat16")),
        *(
            write(one, BY_NAME[name].plan(one, card, None))
            for name, write, one in SAMPLES
            if BY_NAME[name].cards.include(card)
        ),
    ]


@pytest.mark.parametrize("card", [V100, T4, H100, *CARDS], ids=lambda card: card.name)
def test_each_kernel_compiles(card):
    """To machine code if this NVRTC knows the card, and otherwise to PTX."""
    if card is V100 and nvrtc.version() >= (13, 0):
        with pytest.raises(convprim.BackendError, match="install an older NVRTC"):
            kernel_cache.cubin(sources.REORDER, card.capability, None)
        return
    is_known = card.capability in nvrtc.capabilities()
    assert is_known or nvrtc.version() < (12, 8)
    for source in sample_sources(card):
        image = kernel_cache.cubin(source, card.capability, None)
        if is_known:
            assert image.startswith(b"\x7fELF") and b".text." in image
        else:
            assert b".target sm_90\n" in image and b".entry" in image


def test_the_sample_holds_every_kernel():
    sampled = {re.search(r'"(\w+\.cu)"', source)[1] for source in sample_sources(H100)}
    assert sampled == {name for name in kernel_cache.headers() if name.endswith(".cu")}

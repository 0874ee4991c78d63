"""A sample of every kernel, for every card that it runs on. CI runs part with the oldest NVRTC and the newest."""

import pytest
from gpu_helpers import BY_NAME, KERNEL_FILES, SAMPLES, STENCIL_SOURCES, describe, kernel_file, loaded_kernels
from helpers import CARDS, H100, UNARY_POST_OPS, named, problem

import convprim
from convprim import post
from convprim_conf.planning import Gpu
from convprim_gpu.reductions import bias_gradient
from convprim_gpu.runtime import kernel_cache, nvrtc
from convprim_gpu.runtime.device import REORDER_SOURCE

T4 = Gpu("T4", (7, 5), 40, 65536, 1.59e9, 0.32e12)
V100 = Gpu("V100", (7, 0), 80, 98304, 1.53e9, 0.9e12)
CHAIN = [post.add("skip"), post.relu()]
DENSE, DEPTHWISE, NARROW = "mb8ic64ih14oc64kh3ph1", "g64ic64ih30oc64kh3ph1", "g8ic64ih30oc64kh3ph1"


def quantised():
    src, weights = convprim.Spec((1, 8, 9), "uint8"), convprim.Spec((8, 8, 3), "int8")
    return convprim.ConvDesc(src, weights, quant=convprim.Quant(), dst_dtype="uint8", post_ops=CHAIN)._problem


CHOSEN = [
    ("cuda:simt", problem(DENSE, dtype="bfloat16", post_ops=CHAIN)),
    ("cuda:simt", quantised()),
    ("cuda:simt", problem("ic8ih9oc8kh3", scatter_rows=9)),
    ("cuda:direct", problem("g4ic4ih30oc4kh3", post_ops=UNARY_POST_OPS)),
    ("cuda:direct", problem("g4ic4ih30oc4kh3", "backward_weights", "float16")),
    ("cuda:filter", problem("ic1ih999oc1kh5ph2", layout="NCX", padding_mode="reflect")),
    ("cuda:sm80", problem(DENSE, post_ops=CHAIN)),
    ("cuda:sm80", problem(DENSE, "backward_weights", "float16")),
    ("cuda:sm90", problem(DENSE, dtype="bfloat16", post_ops=CHAIN)),
    ("cuda:sm90", problem(DENSE, "backward_data")),
    ("cuda:sm90", problem(DENSE, "backward_weights", fpmath="tf32")),
    ("cuda:sm90", quantised()),
    ("cuda:depthwise", problem(DEPTHWISE, post_ops=CHAIN)),
    ("cuda:depthwise", problem(DEPTHWISE, "backward_weights", "float16")),
    ("cuda:narrow", problem(NARROW, dtype="bfloat16", post_ops=CHAIN)),
    ("cuda:narrow", problem(NARROW, "backward_weights", "float16")),
]


def source_on(card, name, one):
    return loaded_kernels(name, one, BY_NAME[name].plan(one, card, None), card)[0][0]


def sample_sources(card):
    """The records' samples stand in for any file that the choice above leaves out."""
    sources = [REORDER_SOURCE, bias_gradient.source(problem(DENSE, "backward_weights", "bfloat16"))]
    sources += STENCIL_SOURCES
    sources += [source_on(card, name, one) for name, one in CHOSEN if BY_NAME[name].cards.include(card)]
    for name, sample, pass_ in (one for one in SAMPLES if BY_NAME[one[0]].cards.include(card)):
        source = source_on(card, name, describe(sample, pass_, "cpu:reference")._problem)
        if kernel_file(source) not in map(kernel_file, sources):
            sources.append(source)
    return sources


@pytest.mark.parametrize(
    "card", [H100, *(pytest.param(card, marks=pytest.mark.sweep) for card in (T4, V100, *CARDS))], ids=named
)
def test_each_kernel_compiles(card):
    """To machine code if this NVRTC knows the card, and otherwise to PTX."""
    if card is V100 and nvrtc.version() >= (13, 0):
        with pytest.raises(convprim.BackendError, match="install an older NVRTC"):
            kernel_cache.cubin(REORDER_SOURCE, card.capability, None)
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
    assert set(map(kernel_file, sample_sources(H100))) == KERNEL_FILES

"""NVRTC needs no GPU, so every kernel is compiled everywhere."""

import dataclasses
import itertools
import re
from importlib import import_module

import numpy as np
import pytest
from gpu_helpers import BY_NAME
from helpers import BINARY_POST_OPS, CARDS, FLOATS, H100, UNARY_POST_OPS, problem

import convprim
from convprim import post
from convprim_conf.problem import PASSES, padding
from convprim_conf.problem.stencil import Terms
from convprim_gpu.reductions import bias_gradient
from convprim_gpu.runtime import kernel_cache, nvrtc
from convprim_gpu.runtime.device import REORDER_SOURCE
from convprim_gpu.simt import planner as cuda_simt
from convprim_gpu.sm80 import planner as cuda_sm80
from convprim_gpu.sm90 import planner as cuda_sm90
from convprim_gpu.stencil import builder as stencil

LAYER = "mb8ic64ih14oc256kh3"
PERS = itertools.cycle(("element", "channel", "sample_channel", "tensor"))
EVERY_POST_OP = [
    *UNARY_POST_OPS,
    post.prelu("slope"),
    *(getattr(post, name)(name, per=next(PERS)) for name in BINARY_POST_OPS),
]


def source_of(name, one, conf):
    return import_module(f"convprim_gpu.{name}.builder").source(one, conf)


def planned(name, one):
    return source_of(name, one, BY_NAME[f"cuda:{name}"].plan(one, H100, None))


def assert_compiles(source, *entries, capability=(9, 0)):
    image, log = nvrtc.compile_cubin(source, kernel_cache.headers(source), kernel_cache.options(capability))
    assert log == ""
    assert all(entry.encode() in image for entry in entries)


@pytest.mark.parametrize("tile", [*cuda_simt.FLOAT32_TILES, *cuda_simt.SMALL_TILES], ids=str)
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.sweep
def test_simt_tiles(tile, pass_):
    small = tile in cuda_simt.SMALL_TILES
    one = problem(LAYER, pass_, "float64" if small else "float32")
    conf = dataclasses.replace(cuda_simt.plan(one, H100, None), tile=tile, wide_coordinates=small)
    assert_compiles(source_of("simt", one, conf), "simt_gemm", "simt_reduce")


@pytest.mark.parametrize(("dtype", "capability"), list(zip(FLOATS, [(8, 0), (8, 9), (8, 6), (7, 5)], strict=True)))
def test_types_and_post_ops_on_other_cards(dtype, capability):
    one = problem(LAYER, dtype=dtype, layout="NCX", post_ops=EVERY_POST_OP)
    assert_compiles(planned("simt", one), "simt_gemm", capability=capability)
    assert_compiles(bias_gradient.source(one), "bias_partials", "bias_total", capability=capability)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("dtype", "mode"), [("complex64", "reflect"), ("complex128", "edge"), ("float16", "wrap")])
@pytest.mark.sweep
def test_complex_numbers_and_padding_modes(dtype, mode, pass_):
    one = problem("ic64ih14oc256kh3ph1", pass_, dtype, padding_mode=mode)
    assert_compiles(planned("simt", one), "simt_gemm")
    assert_compiles(bias_gradient.source(one), "bias_total")


@pytest.mark.parametrize("dst", ["int32", "uint8", "bfloat16"])
def test_quantised(dst):
    src, weights = convprim.Spec((1, 8, 9), "uint8"), convprim.Spec((8, 8, 3), "int8")
    ops = [] if dst == "int32" else [post.add("skip"), post.relu()]
    one = convprim.ConvDesc(src, weights, quant=convprim.Quant(), dst_dtype=dst, post_ops=ops)._problem
    assert_compiles(planned("simt", one), "simt_gemm")
    assert_compiles(planned("sm80", one), "sm80_gemm")
    assert_compiles(planned("sm90", one), "sm90_gemm")


@pytest.mark.parametrize("index", range(len(cuda_sm90.TILES)))
@pytest.mark.sweep
def test_sm90_tiles(index, monkeypatch):
    tile = cuda_sm90.TILES[index]
    monkeypatch.setattr(cuda_sm90, "TILES", (tile,))
    text = ("ic64iw9oc64kw3", "ic64ih90oc64kh3sh2", "ic64id9oc64kd3")[2 if tile.slides else index % 3]
    text = text.replace("oc64", "oc72") if tile.paired else text  # which is only for lines that straddle
    for pass_ in PASSES:
        keywords = {
            "layout": "NCX" if index % 4 == 1 else "NXC",
            "post_ops": EVERY_POST_OP if (index, pass_) == (0, "forward") else [],
        }
        one = problem(text, pass_, dtype=("bfloat16", "float16")[index % 2], **keywords)
        if cuda_sm90._operands(one).suits(tile):
            assert_compiles(planned("sm90", one), "sm90_gemm")


@pytest.mark.parametrize("tile", cuda_sm90.LIMB_TILES, ids=str)
@pytest.mark.parametrize("pass_", PASSES[1:])
@pytest.mark.sweep
def test_sm90_limbs(tile, pass_, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "LIMB_TILES", (tile,))
    one = problem("ic64ih90oc64kh3sh2", pass_)
    assert_compiles(planned("sm90", one), "sm90_gemm")


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("dtype", "fpmath"), [("float16", "strict"), ("float32", "strict"), ("float32", "tf32")])
@pytest.mark.sweep
def test_sm90_planes(dtype, fpmath, pass_):
    one = problem("mb64ic256ih56oc64kh1", pass_, dtype, "NCX", fpmath=fpmath)
    conf = cuda_sm90.plan(one, H100, None)
    assert conf.padded_plane == 56 * 56 and conf.scratch.unpacked_bytes < 20 << 20  # no copy of an image
    assert_compiles(source_of("sm90", one, conf), "sm90_gemm")


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("name", "groups", "dtype"), [("depthwise", 64, "float32"), ("depthwise", 64, "float16"), ("narrow", 8, "bfloat16")]
)
@pytest.mark.sweep
def test_over_boxes(name, groups, dtype, pass_):
    ops = EVERY_POST_OP if (pass_, groups) == ("forward", 8) else []
    one = problem(f"g{groups}ic64ih30oc64kh3sh2ph1", pass_, dtype, post_ops=ops)
    assert_compiles(planned(name, one), "box_sums")


def test_the_tallest_depthwise_window():
    one = problem("mb1g4ic4ih300iw1oc4kh3kw1dh123dw0")
    assert_compiles(planned("depthwise", one), "box_sums")


@pytest.mark.parametrize("fpmath", ["tf32", "bf16"])
@pytest.mark.parametrize("pass_", PASSES[::2])
def test_rounded_float32(fpmath, pass_):
    one = problem(LAYER, pass_, fpmath=fpmath)
    assert_compiles(planned("sm90", one), "sm90_gemm")
    assert_compiles(planned("sm80", one), "sm80_gemm")


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("index", range(len(CARDS)))
@pytest.mark.sweep
def test_sm80_for_each_card(index, pass_):
    card = CARDS[index]
    text, dtype, layout = [
        ("mb128ic256ih14oc256kh3ph1", "bfloat16", "NXC"),
        ("mb128ic3ih224oc64kh7sh2ph3", "float16", "NXC"),
        ("mb8g32ic128ih56oc128kh3ph1", "float32", "NXC"),
        ("mb8ic3id32oc32kd3pd1", "bfloat16", "NCX"),
        ("mb8ic64iw999oc64kw5", "float32", "NCX"),
    ][index]
    one = problem(text, pass_, dtype, layout, padding_mode="reflect" if index == 3 else "zeros")
    conf = cuda_sm80.plan(one, card, None)
    options = [*kernel_cache.options(card.capability), "--ptxas-options=-v"]
    source = source_of("sm80", one, conf)
    image, log = nvrtc.compile_cubin(source, kernel_cache.headers(source), options)
    static_bytes = re.search(r"'sm80_gemm'.*?Used [^\n]*?(?:(\d+) bytes smem|\n)", log, re.DOTALL)[1]
    assert b"sm80_gemm" in image and "warning" not in log
    assert int(static_bytes or 0) <= conf.static_bytes <= card.shared_bytes - conf.shared_bytes


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("text", "dtype"),
    [("g8ic8ih30oc8kh5sh2", "bfloat16"), ("ic1id30oc1kd3", "float64"), ("g2ic8iw99oc8kw3", "float32")],
)
@pytest.mark.sweep
def test_direct(text, dtype, pass_):
    one = problem(text, pass_, dtype)
    assert_compiles(planned("direct", one), "direct_sums", capability=(7, 5))


@pytest.mark.parametrize(
    ("pass_", "mode"), [("forward", "symmetric"), ("forward", "wrap"), ("backward_weights", "edge")]
)
def test_direct_under_a_padding_mode(pass_, mode):
    one = problem("g4ic4ih30oc4kh5ph2", pass_, padding_mode=mode)
    assert_compiles(planned("direct", one), "direct_sums")


@pytest.mark.parametrize(
    ("text", "dtype", "mode"),
    [
        ("mb8ic1ih999oc1kh31ph15", "float64", "reflect"),
        ("g4ic4id99oc4kd7pd3", "float32", "zeros"),
        ("ic1ih999iw999oc1kh3kw3dh29dw22ph1", "float32", "wrap"),  # nearly all of shared memory
    ],
)
def test_filter(text, dtype, mode):
    one = problem(text, dtype=dtype, layout="NCX", padding_mode=mode, post_ops=[post.add("skip"), post.relu()])
    assert_compiles(planned("filter", one), "filter_sums", capability=(8, 0))


@pytest.mark.parametrize("letter", "?bBhHiIlLqQefd")
@pytest.mark.sweep
def test_stencils(letter):
    mode = padding.MODES[ord(letter) % len(padding.MODES)]
    on_gpu = Terms("line", [0], [(2, 2)], mode, 0, np.empty(0), np.ones(5, letter))
    own = stencil.listing(on_gpu, "float32" if letter == "f" else "float64")
    mean = stencil.listing(on_gpu._replace(summation="running_mean"), "float64")
    for listing, form in (own, "rolled"), (own, "unrolled"), (mean, "checked"):
        is_wide = letter == "d" and form != "unrolled"
        assert_compiles(stencil.source(listing, letter, letter, True, form, is_wide), "stencil_sums")


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex64"])
def test_fft(dtype):
    one = problem("ic2ih99oc3kh31ph15", dtype=dtype, padding_mode="wrap", algorithm="auto")
    assert_compiles(planned("fft", one), "fft_finish", capability=(7, 5))


def test_reorder():
    assert_compiles(REORDER_SOURCE, "reorder_1", "reorder_8", "write_words", capability=(7, 5))


def test_a_compile_error_carries_the_log():
    with pytest.raises(convprim.BackendError, match="nonsense"):
        nvrtc.compile_cubin("nonsense;", {}, [])

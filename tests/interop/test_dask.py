"""convprim.interop.dask against the reference on the whole array."""

import itertools
import os
import re

import numpy as np
import pytest
from helpers import random

import convprim
from convprim import ArgumentError, ConvDesc, Quant, UnsupportedError, post, testing
from convprim_conf.problem.padding import MODES

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
pytest.importorskip("zarr")

from convprim.interop.dask import conv  # noqa: E402

NAMED_PADDINGS = ("valid", "same", "same_lower", "full", "causal")


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def ragged(array, seed=0, most_cuts=2):
    """Cut at random along every axis. Cuts that coincide make empty chunks."""
    rng = np.random.default_rng(seed)
    cuts = [np.sort(rng.integers(0, size + 1, rng.integers(most_cuts + 1))) for size in array.shape]
    chunks = tuple(tuple(np.diff([0, *at, size]).tolist()) for at, size in zip(cuts, array.shape, strict=True))
    return da.from_array(array, chunks)


def on_host(array):
    return np.asarray(array.compute()) if isinstance(array, da.Array) else array


def check(src, weights, bias=None, *, operands=None, scheduler="synchronous", **options):
    arrays = [on_host(array) for array in (src, weights, bias)]
    desc = ConvDesc(*arrays, **options)
    expected = testing.reference(desc, *arrays, operands={key: on_host(one) for key, one in (operands or {}).items()})
    result = conv(src, weights, bias, operands=operands, **options)
    assert isinstance(result, da.Array) and (result.shape, result.dtype) == (desc.dst.shape, desc.dst.dtype)
    blocks = dask.compute(*result.to_delayed().ravel(), scheduler=scheduler)
    assert [block.shape for block in blocks] == list(itertools.product(*result.chunks))
    assert {block.dtype for block in blocks} == {result.dtype}
    testing.assert_close(result.compute(scheduler=scheduler), expected)
    return result


@pytest.mark.parametrize("mode", MODES)
def test_every_halo_of_one_axis(mode):
    """Small integers sum exactly. Padding runs from a crop to several times the size."""
    rng = np.random.default_rng(MODES.index(mode))
    checked = 0
    for seed in range(150):
        size, taps, stride, dilation = (int(rng.integers(1, top)) for top in (13, 5, 6, 4))
        before, after = rng.integers(-4, 15, 2).tolist()
        if size + min(before, 0) + min(after, 0) < 1 or size + before + after <= (taps - 1) * dilation:
            continue
        src, weights = (rng.integers(1, 100, (1, 1, length)).astype(np.float32) for length in (size, taps))
        options = {"stride": stride, "dilation": dilation, "padding": [(before, after)], "padding_mode": mode}
        expected = testing.reference(ConvDesc(src, weights, **options), src, weights)
        result = conv(ragged(src, seed, most_cuts=6), weights, **options).compute()
        assert result.tolist() == expected.tolist(), (seed, size, taps, options)
        checked += 1
    assert checked > 100


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [*NAMED_PADDINGS, 2, -1, (1, 3), ((0, 4), (-2, 12))], ids=str)
def test_padding(padding, mode):
    src = da.from_array(random(1, 2, 11, 10), (1, 2, (1, 0, 6, 4), (0, 5, 2, 3, 0)))
    check(src, random(3, 2, 4, 3), padding=padding, padding_mode=mode, stride=(2, 1), dilation=(1, 2))


@pytest.mark.parametrize("mode", MODES)
def test_chunks_smaller_than_the_halo(mode):
    src = da.from_array(random(1, 1, 5, 6), 1)
    check(src, random(2, 1, 3, 4), padding="same", dilation=(3, 1), padding_mode=mode)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("weights_layout", ["OIX", "OXI", "XIO"])
@pytest.mark.parametrize("layout", ["NCX", "NXC", "NCX4c"])
def test_layouts_with_groups_and_flip(layout, weights_layout, rank):
    sizes, taps = (7, 6, 5)[:rank], (4, 2, 3)[:rank]
    src = random(*{"NCX": (2, 8, *sizes), "NXC": (2, *sizes, 8), "NCX4c": (2, 2, *sizes, 4)}[layout])
    weights = random(*{"OIX": (12, 4, *taps), "OXI": (12, *taps, 4), "XIO": (*taps, 4, 12)}[weights_layout])
    options = {"layout": layout, "weights_layout": weights_layout, "groups": 2, "flip": True, "padding": "same"}
    options |= {"stride": (2, 1, 1)[:rank], "post_ops": [post.mul("gain", per="sample_channel")]}
    check(ragged(src, rank), weights, random(12), operands={"gain": random(2, 12)}, **options)


def test_choices_in_any_letter_case():
    options = {"layout": " nXc", "weights_layout": "Xio ", "padding": "FULL", "padding_mode": " Wrap"}
    check(da.from_array(random(2, 9, 3), 2), random(4, 3, 5), stride=np.array([2]), **options)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "complex64", "complex128"])
def test_types(dtype):
    src, weights, bias = (random(*shape, dtype=dtype) for shape in ((2, 3, 9, 8), (4, 3, 3, 3), (4,)))
    check(da.from_array(src, (1, 2, 4, 5)), weights, bias, padding=1)


def test_a_wider_dst_and_a_byte_swapped_src():
    src = da.from_array(random(1, 2, 9, dtype="float16").astype(">f2"), 4)
    check(src, random(3, 2, 3, dtype="float16"), dst_dtype="float32", padding=1)


@pytest.mark.parametrize("wrap", [np.asarray, ragged], ids=["numpy", "dask"])
@pytest.mark.parametrize("layout", ["NCX", "NXC", "NCX4c"])
def test_post_ops_with_every_kind_of_operand(layout, wrap):
    src = random(*{"NCX": (3, 4, 9, 8), "NXC": (3, 9, 8, 4), "NCX4c": (3, 1, 9, 8, 4)}[layout])
    weights, options = random(8, 4, 3, 3), {"layout": layout, "stride": (2, 1), "padding": 1}
    post_ops = [
        post.add("skip"),
        post.mul("gain", per="sample_channel"),
        post.prelu("slope"),
        post.sub("offset", per="tensor"),
        post.maximum("floor", per="tensor"),
    ]
    shapes = {"skip": ConvDesc(src, weights, **options).dst.shape, "gain": (3, 8), "slope": (8,), "offset": ()}
    operands = {"floor": -2, **{name: wrap(random(*shape, seed=1)) for name, shape in shapes.items()}}
    check(da.from_array(src, 2), wrap(weights), wrap(random(8)), operands=operands, post_ops=post_ops, **options)


def test_src_as_its_own_operand_and_a_lazy_scalar():
    src = da.from_array(random(1, 2, 12), 5)
    post_ops = [post.add("skip"), post.div("peak", per="tensor")]
    check(src, random(2, 2, 3), padding=1, post_ops=post_ops, operands={"skip": src, "peak": src.max()})


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("dst_dtype", ["int32", "float32", "uint8"])
def test_quantisation_pads_with_the_zero_point(dst_dtype, mode):
    fields = {"src_zero_point": 131, "weights_zero_point": [1, -2, 3]}
    if dst_dtype != "int32":  # powers of two, so that no value lands on either side of a half by rounding
        fields |= {"src_scale": 2**-4, "weights_scale": [2**-3, 2**-4, 2**-5]}
    if dst_dtype == "uint8":
        fields |= {"dst_scale": 4, "dst_zero_point": 100}
    src, weights = da.from_array(random(2, 2, 7, 8, dtype="uint8"), 3), random(3, 2, 3, 3, dtype="int8")
    options = {"padding": ((7, 1), (2, 6)), "padding_mode": mode, "dst_dtype": dst_dtype, "quant": Quant(**fields)}
    check(src, weights, np.array([5, -700, 90], np.int32), **options)


def test_bytes_without_quant():
    check(da.from_array(random(1, 2, 9, dtype="int8"), 2), random(3, 2, 3, dtype="int8"), padding="full")


def test_an_empty_batch():
    src, skip = da.zeros((0, 2, 9), dtype="float32", chunks=4), np.zeros((0, 3, 7), np.float32)
    assert check(src, random(3, 2, 3), post_ops=[post.add("skip")], operands={"skip": skip}).shape == (0, 3, 7)


def test_nan_reaches_only_its_windows():
    src = random(1, 1, 12)
    src[0, 0, 4] = np.nan
    result = conv(da.from_array(src, 4), random(1, 1, 3), dilation=2, padding="same").compute()
    assert np.flatnonzero(np.isnan(result)).tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("chunks", "options", "expected"),
    [
        ((3, 0, 1, 6), {"padding": "same"}, (3, 1, 6)),
        ((4, 4, 2), {"padding": "valid"}, (4, 4)),
        ((4, 4, 2), {"padding": 5}, (4, 4, 4, 4, 2)),
        ((4, 4, 2), {"padding": "same", "stride": 2}, (2, 2, 1)),
        ((10,), {"padding": "full"}, (12,)),
    ],
)
def test_the_chunks_of_dst(chunks, options, expected):
    src = da.from_array(random(3, 2, 10), ((2, 0, 1), 1, chunks))
    assert check(src, random(4, 2, 3), **options).chunks == ((2, 1), (4,), expected)


def test_a_block_computes_only_the_chunks_that_it_reads():
    computed = []

    def note(chunk, block_id=None):
        computed.append(block_id[2])
        return chunk

    src = da.from_array(random(1, 1, 40), 4).map_blocks(note, meta=np.empty((0, 0, 0), np.float32))
    result = conv(src, random(1, 1, 3), padding="same", padding_mode="wrap")
    assert not computed
    result.blocks[0, 0, 0].compute()
    assert sorted(computed) == [0, 1, 9]


def test_an_axis_past_32_bits():
    src = da.ones((1, 1, 2**33), dtype="float32", chunks=(1, 1, (*[2**30] * 7, 2**30 - 12, 4, 8)))
    result = conv(src, np.ones((1, 1, 3), np.float32), padding="same")
    assert result.chunks == src.chunks
    assert result.blocks[0, 0, -1].compute().ravel().tolist() == [3, 3, 3, 3, 3, 3, 3, 2]


def test_a_scratchpad_limit_holds_for_each_block_and_not_for_the_whole(monkeypatch):
    monkeypatch.setenv("CONVPRIM_SCRATCHPAD_LIMIT", "1MiB")
    src = da.ones((1, 1, 2**20, 8), dtype="float32", chunks=(1, 1, 2**12, 8))
    for limit in ({}, {"scratchpad_limit": "2MiB"}):
        result = conv(src, np.ones((8, 8, 3), np.float32), layout="NCX8c", **limit)
        assert (result.blocks[0, 0, 5].compute() == 24).all()


def test_different_calls_share_a_graph():
    src, weights = da.from_array(random(1, 1, 9), 4), random(1, 1, 3)
    scaled = {"post_ops": [post.mul("gain", per="tensor")]}
    calls = [
        *({"padding": 2, "padding_mode": mode} for mode in MODES),
        *({"padding": pair} for pair in ([(1, 0)], [(0, 1)])),
        *({"flip": flip} for flip in (False, True)),
        *({"post_ops": [post.linear(scale)]} for scale in (2, 3)),
        *({**scaled, "operands": {"gain": gain}} for gain in (2, 3, np.array(4, np.float32))),
    ]
    for call, result in zip(calls, dask.compute(*(conv(src, weights, **call) for call in calls)), strict=True):
        testing.assert_close(result, convprim.conv(src.compute(), weights, **call))
    assert conv(src, weights).name == conv(src, weights.copy()).name != conv(src, -weights).name


def test_later_changes_to_the_arguments_do_not_show():
    src, weights, stride = random(1, 1, 9), random(1, 1, 3), [2]
    expected, result = convprim.conv(src, weights, stride=stride), conv(da.from_array(src, 4), weights, stride=stride)
    weights[:], stride[0] = 0, 1
    testing.assert_close(result.compute(), expected)


def test_dispatch_keywords_reach_the_blocks(monkeypatch, capsys):
    result = conv(da.from_array(random(1, 2, 12), 4), random(2, 2, 3), padding=1, impl="cpu:gemm")
    convprim.clear_cache()
    monkeypatch.setenv("CONVPRIM_VERBOSE", "2")
    result.compute()
    assert re.findall(r"execute ([\w:]+)", capsys.readouterr().err) == ["cpu:gemm"] * 3


@pytest.mark.gpu
def test_blocks_on_the_gpu():
    check(da.from_array(random(2, 3, 12, 12), 6), random(4, 3, 3, 3), padding="same", backend="cuda")


ADD = {"post_ops": [post.add("skip")]}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"out": np.empty((2, 3, 7), np.float32)}, UnsupportedError, "out can't be written"),
        ({"stream": 0}, UnsupportedError, "stream belongs"),
        ({"scatter_rows": 5}, UnsupportedError, "scattered rows can't be written"),
        ({"scratchpad": bytearray(8)}, ArgumentError, "no argument 'scratchpad'"),
        ({"strides": 2}, ArgumentError, "Did you mean 'stride'"),
        ({"backend": "tpu"}, ArgumentError, "backend is 'tpu'"),
        ({"impl": "cpu:winograd"}, UnsupportedError, "cpu:winograd"),
        ({"padding": -5}, ArgumentError, "crops all 9"),
        ({"src": random(2, 2, 9)}, ArgumentError, "src must be a Dask array"),
        ({"src": da.ones((2, 2, 9), dtype="f4")[da.ones(2) > 0]}, ArgumentError, "compute_chunk_sizes"),
        ({"src": da.ma.masked_less(da.ones((2, 2, 9), dtype="f4"), 0)}, ArgumentError, "src is masked"),
        ({"weights": np.ma.masked_less(random(3, 2, 3), 0)}, ArgumentError, "weights is masked"),
        ({"weights": [[[1.0]]]}, ArgumentError, "weights must be a NumPy or Dask array"),
        ({"weights": random(3, 2, 3, dtype="float64")}, ArgumentError, "cast weights to float32"),
        ({"operands": [1]}, ArgumentError, "operands must be a dict"),
        ({"operands": {"skip": 1}}, ArgumentError, r"post-ops need \[\]"),
        (ADD, ArgumentError, r"post-ops need \['skip'\]"),
        ({**ADD, "operands": {"skip": random(2, 3, 8)}}, ArgumentError, r'\(2, 3, 7\) for per="element"'),
        ({**ADD, "operands": {"skip": random(3)}}, ArgumentError, r"skip'\] has shape \(3,\)"),
        ({**ADD, "operands": {"skip": 1}}, ArgumentError, r"skip'\] must be"),
        ({**ADD, "operands": {"skip": da.ones((2, 3, 7))}}, ArgumentError, "is float64 but must be float32"),
    ],
)
def test_refusals_come_at_the_call(changes, error, message):
    with pytest.raises(error, match=message):
        conv(**{"src": da.from_array(random(2, 2, 9), 4), "weights": random(3, 2, 3), **changes})


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda chunk: chunk.astype(np.float64), ArgumentError, r"computes one of \(1, 1, 4\) float64"),
        (lambda chunk: chunk[..., :1], ArgumentError, r"computes one of \(1, 1, 1\) float32"),
        (lambda chunk: np.ma.masked_less(chunk, 0), ArgumentError, "src is masked"),
        (lambda chunk: chunk.tolist(), UnsupportedError, "only NumPy's are taken"),
    ],
)
def test_chunks_that_are_not_as_declared(spoil, error, message):
    src = da.from_array(random(1, 1, 8), 4).map_blocks(spoil, meta=np.empty((0, 0, 0), np.float32))
    with pytest.raises(error, match=message):
        conv(src, random(1, 1, 3)).compute()


def test_on_a_cluster_of_processes(tmp_path):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            local_directory=str(tmp_path),
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        assert len({os.getpid(), *client.run(os.getpid).values()}) == 3
        src = da.from_array(random(2, 2, 9, 8, 7), (1, 2, (1, 0, 8), (5, 3), 7))
        options = {"stride": (2, 1, 1), "dilation": (2, 1, 2), "padding": "same", "padding_mode": "reflect"}
        options |= {"post_ops": [post.add("skip"), post.relu()], "operands": {"skip": ragged(random(2, 3, 5, 8, 7))}}
        check(src, random(3, 2, 3, 3, 3), random(3), scheduler=client, **options)

        src, quant = da.from_array(random(1, 2, 20, dtype="uint8"), 6), Quant(src_zero_point=9, weights_scale=[1, 2])
        check(src, random(2, 2, 3, dtype="int8"), padding=2, quant=quant, scheduler=client)
        check(src.astype("bfloat16"), random(2, 2, 3, dtype="bfloat16"), padding=2, scheduler=client)


@pytest.mark.parametrize("dtype", ["uint16", ">u2", "int16", "uint8"])
def test_integers_as_microscopes_write_them(dtype):
    counts = (np.arange(40).reshape(1, 1, 40) * 1601).astype(dtype)
    weights = np.array([[[0.25, 0.5, -1]]], np.float32)
    found = conv(da.from_array(counts, 7), weights, padding="same").compute()
    np.testing.assert_array_equal(found, convprim.conv(counts.astype(np.float32), weights, padding="same"), strict=True)

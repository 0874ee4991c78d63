"""The bias gradient that the CUDA implementations share. Small integers make every order of summing exact."""

import numpy as np
import pytest

from convprim import ConvDesc, Primitive, Spec
from convprim_conf.problem import BFLOAT16

pytestmark = pytest.mark.gpu

# With and without whole runs of channels and of pixels, in one part and in many.
SHAPES = [(3, 40, 14, 14), (5, 37, 7, 9), (2, 8, 6, 10), (40, 1, 64, 68), (9, 100, 30, 34), (1, 12, 1, 1)]
VIEWS = {
    "dense": lambda array: array,
    "shifted": lambda array: np.concatenate([array.ravel()[:1], array.ravel()])[1:].reshape(array.shape),
    "cut from more of axis 1": lambda array: np.concatenate([array, array[:, :1]], 1)[:, :-1],
    "cut from more of axis 3": lambda array: np.concatenate([array, array[..., :1]], 3)[..., :-1],
    "reversed": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
}


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize("dtype", ["float32", "float16", BFLOAT16, "float64", "complex64", "complex128"], ids=str)
def test_sums_are_exact_for_any_view(dtype, layout, cupy):
    dtype = np.dtype(dtype)
    wide = np.dtype("float32") if dtype.itemsize == 2 else dtype
    for batch, channels, *size in SHAPES:
        values = np.random.default_rng(channels).integers(-3, 5, (batch, channels, *size))
        values = values * (1 + 2j) if dtype.kind == "c" else values
        grad_dst = np.ascontiguousarray(values if layout == "NCX" else np.moveaxis(values, 1, -1)).astype(dtype)
        src = cupy.asarray(np.zeros((batch, 1, *size) if layout == "NCX" else (batch, *size, 1), dtype))
        weights, bias = (Spec(shape, dtype, device="cuda") for shape in ((channels, 1, 1, 1), (channels,)))
        desc = ConvDesc(src, weights, bias, layout=layout, impl="cuda:simt").backward_weights(dtype=wide)
        primitive = Primitive(desc)
        for name, view_of in VIEWS.items():
            _, grad_bias = primitive.execute(view_of(cupy.asarray(grad_dst)), src=src)
            np.testing.assert_array_equal(grad_bias.get(), values.sum((0, 2, 3)), f"{name} {grad_dst.shape}")

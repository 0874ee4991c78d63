"""A reference, test data and comparisons, for checking convolutions."""

import inspect
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim import _binding, _transfer
from convprim._arrays import device_ordinal, import_cupy, spec_of, view_of
from convprim._checked_call import as_scalar, check_indices, check_shape
from convprim._descriptor import Descriptor
from convprim._packed import PackedWeights
from convprim._streams import Streams
from convprim_conf.problem import arguments, dtypes, errors
from convprim_conf.runtime import View
from convprim_cpu.reference.definition import compute

__all__ = ["assert_close", "fill", "reference", "relative_error", "ulp_distance"]

# One rounding for the 16-bit types, and the error of a long sum for the others.
_DEFAULT_RTOL = {dtypes.FLOAT64: 1e-12, dtypes.FLOAT32: 2e-5, dtypes.FLOAT16: 2**-10, dtypes.BFLOAT16: 2**-7}


def reference(desc: Descriptor, *arrays: Any, **keywords: Any) -> Any:
    """What `Primitive(desc).execute` should give, by the definition, on the host in float64, complex128 or int64.

    Parameters
    ----------
    desc, *arrays, **keywords
        A descriptor, and the arguments of its `Primitive.execute`. `out` is not written.

    Examples
    --------
    >>> x, w = np.float32([[[1, 2, 3]]]), np.float32([[[1, 1]]])
    >>> convprim.testing.reference(convprim.ConvDesc(x, w), x, w)
    array([[[3., 5.]]])
    """
    if not isinstance(desc, Descriptor):
        raise errors.ArgumentError(f"reference takes a descriptor first, not a {type(desc).__name__}")
    problem = desc._problem

    def forward(
        src: Any, weights: Any, bias: Any = None, *, operands: Any = None, out: Any = None, scatter: Any = None
    ) -> list[Any]:
        return _binding.forward(problem, src, weights, bias, operands, out, scatter)

    def backward_data(grad_dst: Any, *, weights: Any, out: Any = None) -> list[Any]:
        return [out, weights, grad_dst]

    def backward_weights(grad_dst: Any, *, src: Any, out: Any = None) -> list[Any]:
        return _binding.backward_weights(problem, grad_dst, src, out)

    bind: Any = {"forward": forward, "backward_data": backward_data, "backward_weights": backward_weights}
    quant = _binding.call_quant(problem, keywords.get("quant"))
    keywords = {name: value for name, value in keywords.items() if name not in ("quant", "stream", "scratchpad")}
    arguments.reject_unknown(keywords, inspect.signature(bind[problem.pass_]).parameters, "reference")
    values: list[NDArray[Any] | None] = []
    for slot, array in zip(problem.slots, bind[problem.pass_](*arrays, **keywords), strict=True):
        value = _on_host(slot.name, array) if slot.is_read else None
        if value is not None:
            check_shape(slot, value.shape)
        if slot.holds_indices:
            check_indices(view_of(slot.name, array), problem)
        values.append(value)
    results = compute(problem, values, quant)
    return (*results, None)[:2] if problem.pass_ == "backward_weights" else results[0]


def fill(spec: Any, kind: str = "random", *, seed: int = 0) -> Any:
    """A new array of test data: NumPy's on the CPU, CuPy's on a GPU.

    Parameters
    ----------
    spec, seed
        A Spec or an array, whose shape, type and device the result takes, and the seed for "random".
    kind : {"random", "sequential", "linear", "identity"}
        "random" is standard normal. "sequential" counts from 0, and starts again where the type would skip integers.
        "linear" rises evenly from -1 to 1. "identity" is the "OIX" filter that copies its input under padding="same".
        For integers, "random" and "linear" cover the type's range.

    Examples
    --------
    >>> convprim.testing.fill(convprim.Spec((1, 1, 3), "float64"), "identity")
    array([[[0., 1., 0.]]])
    """
    spec = spec_of("spec", spec)
    kind = arguments.choice("kind", kind, ("random", "sequential", "linear", "identity"))
    if spec.dtype not in (*dtypes.INPUTS, dtypes.INT32):
        raise errors.ArgumentError(f"fill makes {dtypes.names((*dtypes.INPUTS, dtypes.INT32))}, not {spec.dtype}")
    size, is_integer = math.prod(spec.shape), spec.dtype.kind in "iu"
    low, high = (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max) if is_integer else (-1, 1)
    generator = np.random.default_rng(arguments.integer("seed", seed, 0))
    values: NDArray[Any]
    if kind == "random" and is_integer:
        values = generator.integers(low, high, size, spec.dtype, endpoint=True)
    elif kind == "random" and spec.dtype in dtypes.COMPLEX:
        values = generator.standard_normal(2 * size).view(np.complex128)
    elif kind == "random":
        values = generator.standard_normal(size, dtypes.wide(spec.dtype))
    elif kind == "sequential":
        values = np.arange(size) % (high + 1 if is_integer else 2 ** dtypes.SIGNIFICANT_BITS[spec.dtype])
    elif kind == "linear":
        values = np.linspace(low, high, size)
    else:
        values = _identity(spec.shape)
    array = values.astype(spec.dtype, copy=False).reshape(spec.shape)
    return array if spec.device == "cpu" else _to_cupy(array, spec.device)


def relative_error(actual: Any, expected: Any) -> float:
    """|actual - expected| / |expected| in the L2 norm.

    Parameters
    ----------
    actual, expected : array
        Of one shape. NaN and Inf count as no error where both have the same.

    Examples
    --------
    >>> convprim.testing.relative_error([3.0, 0.0], [4.0, 0.0])
    0.25
    """
    got, wanted = (_widest(array) for array in _pair(actual, expected))
    keep = np.isfinite(wanted) | ~_identical(got, wanted)
    got, wanted = got[keep], wanted[keep]
    if not (np.isfinite(got).all() and np.isfinite(wanted).all()):
        return math.inf
    error, size = _norm(got / 2 - wanted / 2), _norm(wanted / 2)
    return error / size if size else (math.inf if error else 0.0)


def ulp_distance(actual: Any, expected: Any) -> int:
    """The largest distance between two arrays' elements, in units in the last place (ULPs) of actual's type.

    Parameters
    ----------
    actual, expected : array
        `expected` is first rounded to that type. -0 equals 0, NaN equals NaN, and NaN is 2**64 - 1 from any number.

    Examples
    --------
    >>> convprim.testing.ulp_distance(np.float32([1]), [1 + 2**-22])
    2
    """
    return int(_ulps(*_pair(actual, expected)).max(initial=0))


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None, ulps: int | None = None
) -> None:
    """Raises AssertionError, naming the worst element, unless |actual - expected| <= atol + rtol * |expected|.

    Parameters
    ----------
    actual, expected : array
        Of one shape, on any device.
    rtol, atol : float, optional
        `rtol` defaults by actual's type, to 2e-5 for float32. `atol` defaults to that default, or `rtol` if less, times
        the root mean square of `expected`, since the error of a sum follows the size of its terms.
    ulps : int, optional
        Bounds `ulp_distance` instead, or as well if a tolerance is given.

    Examples
    --------
    >>> convprim.testing.assert_close(np.float32([1, 2]), [1, 2.00001])
    """
    got, wanted = _on_host("actual", actual), _on_host("expected", expected)
    if got.shape != wanted.shape:
        raise AssertionError(f"actual has shape {got.shape} but expected has {wanted.shape}")
    if ulps is not None:
        distance = _ulps(got, wanted)
        _report(got, wanted, distance > arguments.integer("ulps", ulps, 0), distance, f"{ulps} ULPs")
        if rtol is None and atol is None:
            return

    exact = _widest(wanted)
    finite = exact[np.isfinite(exact)]
    usual = _DEFAULT_RTOL.get(got.real.dtype.newbyteorder("="), 0.0)
    rtol = usual if rtol is None else arguments.real("rtol", rtol)
    root_mean_square = _norm(finite / math.sqrt(max(finite.size, 1)))
    atol = min(rtol, usual) * root_mean_square if atol is None else arguments.real("atol", atol)
    with np.errstate(all="ignore"):
        difference, allowed = np.abs(_widest(got) - exact), atol + rtol * np.abs(exact)
        # Rounding alone may take a value to Inf or among the subnormals.
        rounded = wanted.astype(got.dtype) if rtol and got.dtype in dtypes.FLOATS and exact.dtype.kind != "c" else exact
        close = _identical(got, rounded) | (np.isfinite(difference) & (difference <= allowed))
        badness = np.nan_to_num(difference - allowed, nan=np.inf, posinf=np.inf)
    _report(got, wanted, ~close, badness, f"rtol={rtol:.3g}, atol={atol:.3g}")


def _on_host(name: str, array: Any) -> NDArray[Any]:
    if isinstance(array, PackedWeights):
        return _transfer.download(array.snapshot, Streams([]))
    if isinstance(array, list | tuple) or as_scalar(array) is not None:
        return np.asarray(array)
    return _transfer.to_numpy(name, array.detach() if getattr(array, "requires_grad", False) else array)


def _to_cupy(array: NDArray[Any], device: str) -> Any:
    cupy = import_cupy()
    with cupy.cuda.Device(None if device == "cuda" else device_ordinal(device)):
        result = cupy.empty(array.shape, array.dtype)
    view = view_of("result", result)
    _transfer.copy(View.of_numpy(array), view, Streams([result]))
    return result


def _identity(shape: tuple[int, ...]) -> NDArray[Any]:
    if len(shape) < 2:
        raise errors.ArgumentError(f'an "identity" needs the shape (O, I, *X), not {shape}')
    values = np.zeros(shape)
    if values.size:
        outputs = np.arange(shape[0])
        centre: Any = (..., *((taps - 1) // 2 for taps in shape[2:]))
        values[centre][outputs, outputs % shape[1]] = 1
    return values


def _pair(actual: Any, expected: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    got, wanted = _on_host("actual", actual), _on_host("expected", expected)
    if got.shape != wanted.shape:
        raise errors.ArgumentError(f"actual has shape {got.shape} but expected has {wanted.shape}")
    return got, wanted


def _widest(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _identical(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _norm(values: NDArray[Any]) -> float:
    """Scaled, so that the squares neither overflow nor vanish."""
    largest = float(np.abs(values).max(initial=0))
    return largest and largest * math.sqrt(np.square(np.abs(values) / largest).sum())


def _ulps(got: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.uint64]:
    dtype = got.dtype.newbyteorder("=")
    if dtype in dtypes.COMPLEX:
        return np.asarray(np.maximum(_ulps(got.real, wanted.real), _ulps(got.imag, wanted.imag)))
    if dtype.kind in "iu":
        return np.asarray(np.abs(got.astype(np.int64) - np.rint(wanted).astype(np.int64)), np.uint64)
    if dtype not in dtypes.FLOATS:
        raise errors.ArgumentError(f"ULPs need numbers, but actual is {dtype}")
    with np.errstate(all="ignore"):
        a, b = got.astype(dtype).reshape(-1), wanted.astype(dtype).reshape(-1)
        one_is_nan, both_are_nan = (a != a) ^ (b != b), (a != a) & (b != b)
    # Without its sign, a float's bits count the values between it and zero.
    bits = [array.view(f"i{dtype.itemsize}").astype(np.int64) for array in (a, b)]
    x, y = ((part & (2 ** (8 * dtype.itemsize - 1) - 1)).astype(np.uint64) for part in bits)
    distance: NDArray[np.uint64] = np.where((bits[0] < 0) == (bits[1] < 0), np.maximum(x, y) - np.minimum(x, y), x + y)
    distance[both_are_nan], distance[one_is_nan] = 0, 2**64 - 1
    return distance.reshape(got.shape)


def _report(got: NDArray[Any], wanted: NDArray[Any], bad: Any, badness: Any, bound: str) -> None:
    if not bad.any():
        return
    worst = np.flatnonzero(bad)[np.asarray(badness)[bad].argmax()]
    index = tuple(map(int, np.unravel_index(worst, got.shape)))
    raise AssertionError(
        f"{int(bad.sum())} of {got.size} elements differ by more than {bound}. The worst is at {index}: "
        f"{got[index].item()!r}, expected {wanted[index].item()!r}. "
        f"The relative L2 error is {relative_error(got, wanted):.3g}"
    )

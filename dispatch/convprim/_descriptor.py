"""Descriptors: a validated problem and the plan chosen for it."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from convprim import _environment, _request, _selection, _tuning
from convprim._arrays import spec_of
from convprim_conf.planning import Conf
from convprim_conf.problem import ArgumentError, Quant, Spec, UnsupportedError
from convprim_conf.problem.arguments import boolean, integer, reject_unknown
from convprim_conf.problem.dtypes import as_dtype
from convprim_conf.problem.options import Purpose, parse_options
from convprim_conf.problem.padding import Pair
from convprim_conf.problem.post_ops import PostOp
from convprim_conf.problem.validation import build_problem
from convprim_gpu.runtime import device as gpus

PICKLE_VERSION = 1
_Descriptor = TypeVar("_Descriptor", bound="Descriptor")


class Descriptor:
    """What ConvDesc and ConvTransposeDesc share. It holds no array."""

    _transposed: ClassVar[bool]
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        if Descriptor in cls.__bases__:
            parameters = inspect.signature(cls.__init__).parameters.values()
            cls._defaults = {one.name: one.default for one in parameters if one.kind == one.KEYWORD_ONLY}

    @classmethod
    def _create(cls, purpose: Purpose, given: Mapping[str, Any], *, measures: bool = False) -> Self:
        desc = cls.__new__(cls)
        desc._plan(purpose, given, measures=measures)
        return desc

    def _plan(self, purpose: Purpose, given: Mapping[str, Any], *, measures: bool = False) -> None:
        reject_unknown(given, ("src", "weights", "bias", *self._defaults), type(self).__name__)
        given = {"bias": None, **self._defaults, **given}
        settings = _environment.read()
        options = parse_options(given, self._transposed)
        src, weights = spec_of("src", given["src"]), spec_of("weights", given["weights"])
        bias = None if given["bias"] is None else spec_of("bias", given["bias"])
        backend, impl = _request.parse_backend(given["backend"]), _request.parse_impl(given["impl"])
        limit = _environment.byte_count("scratchpad_limit", given["scratchpad_limit"])
        threads = None if given["threads"] is None else integer("threads", given["threads"], 1)
        self._purpose = purpose
        self._arguments: dict[str, Any] = {"src": src, "weights": weights, "bias": bias}
        self._arguments |= {name: value for name, value in vars(options).items() if name in self._defaults}
        self._arguments |= {"backend": backend, "impl": impl, "scratchpad_limit": limit, "threads": threads}

        src, weights, bias = _placed(src), _placed(weights), bias and _placed(bias)
        self._problem = build_problem(purpose, self._transposed, src, weights, bias, options)
        self._request = _request.resolve(backend, impl, settings, src.device)
        for name, spec in (("weights", weights), ("bias", bias)):
            if spec and spec.device != src.device and not self._request.permits_copies:
                raise ArgumentError(
                    f"src is on {src.device} but {name} on {spec.device}; "
                    'move one, or pass backend="cpu" or "cuda" to have it copied'
                )
        self._limit = limit = settings.scratchpad_limit if limit is None else limit
        self._choice = _tuning.Job(self._problem, self._request, limit, threads, settings).choose(measures)
        self._verbose = settings.verbose
        if self._verbose:
            print(*(f"convprim: {line}" for line in self.explain().splitlines()), sep="\n", file=sys.stderr)

    @property
    def src(self) -> Spec:
        return self._problem.src

    @property
    def weights(self) -> Spec:
        return self._problem.weights

    @property
    def bias(self) -> Spec | None:
        return self._problem.bias

    @property
    def dst(self) -> Spec:
        return self._problem.dst

    @property
    def padding(self) -> tuple[Pair, ...]:
        """(before, after) for each spatial axis."""
        return self._problem.padding

    @property
    def backend(self) -> str:
        """Where it runs: "cpu" or "cuda"."""
        return self._choice.winner.implementation.backend

    @property
    def impl(self) -> str:
        return self._choice.winner.implementation.name

    @property
    def conf(self) -> Conf:
        """The frozen blocking and threading plan, for reading. Its fields may change between releases."""
        return self._choice.winner.conf

    @property
    def scratchpad_bytes(self) -> int:
        """The size of buffer that `execute(scratchpad=)` takes."""
        return self._choice.winner.scratch.nbytes

    def explain(self) -> str:
        """Says which implementation was picked, and why not the others.

        Examples
        --------
        >>> print(convprim.ConvDesc(np.ones((1, 1, 8)), np.ones((1, 1, 3))).explain())  # doctest: +ELLIPSIS
        conv1d forward float64, src (1, 1, 8) NCX, ...
        picked cpu:...
        """
        winner, basis = self._choice.winner, "measured at" if self._choice.gain else "expected to take"
        lines = [
            str(self._problem),
            f"picked {self.impl} on {winner.device.name}: {basis} {_selection.duration(winner.seconds)}, "
            f"with {self.scratchpad_bytes} bytes of scratch",
            *([f"  {details}"] if (details := self.conf.details()) else []),
            *(f"not {name}: {verdict}" for name, verdict in self._choice.verdicts.items()),
        ]
        return "\n".join(lines)

    def replace(self, **changes: Any) -> Self:
        """A descriptor of the same pass, planned afresh with some of the constructor's arguments changed.

        Parameters
        ----------
        **changes
            Any of the constructor's arguments, by name.

        Examples
        --------
        >>> convprim.ConvDesc(np.ones((1, 1, 8)), np.ones((1, 1, 3))).replace(stride=2).dst.shape
        (1, 1, 3)
        """
        return self._create(self._purpose, self._arguments | changes)

    def backward_data(self, *, accumulate: bool = False, **unknown: Any) -> Self:
        """The descriptor of the pass from grad_dst and the weights to grad_src.

        Parameters
        ----------
        accumulate : bool
            Adds the gradient into `out`, which `execute` then needs.

        Examples
        --------
        >>> desc = convprim.ConvDesc(np.ones((1, 1, 4)), np.ones((1, 1, 2))).backward_data()
        >>> convprim.Primitive(desc).execute(np.ones((1, 1, 3)), weights=np.ones((1, 1, 2)))
        array([[[1., 2., 2., 1.]]])
        """
        reject_unknown(unknown, ["accumulate"], "backward_data")
        return self._create(Purpose("backward_data", boolean("accumulate", accumulate)), self._arguments)

    def backward_weights(self, *, accumulate: bool = False, dtype: Any = None, **unknown: Any) -> Self:
        """The descriptor of the pass from grad_dst and src to grad_weights, and to grad_bias if there is a bias.

        Parameters
        ----------
        accumulate : bool
            Adds the gradients into `out`, which `execute` then needs.
        dtype : dtype, optional
            "float32" gives float32 gradients from 16-bit inputs.

        Examples
        --------
        >>> desc = convprim.ConvDesc(np.ones((1, 1, 4)), np.ones((1, 1, 2))).backward_weights()
        >>> convprim.Primitive(desc).execute(np.ones((1, 1, 3)), src=np.ones((1, 1, 4)))
        (array([[[3., 3.]]]), None)
        """
        reject_unknown(unknown, ["accumulate", "dtype"], "backward_weights")
        name = None if dtype is None else as_dtype("dtype", dtype).name
        return self._create(Purpose("backward_weights", boolean("accumulate", accumulate), name), self._arguments)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._problem}; {self.impl}>"

    def __getstate__(self) -> dict[str, Any]:
        arguments = dict(self._arguments)
        for newer in ("scatter_rows", "threads"):
            if arguments[newer] is None:  # so that releases without it can read the pickle
                del arguments[newer]
        return {"version": PICKLE_VERSION, "purpose": tuple(self._purpose), "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise UnsupportedError(
                f"this descriptor was pickled in format {state['version']}, "
                f"and this release reads up to {PICKLE_VERSION}; upgrade convprim"
            )
        self._plan(Purpose(*state["purpose"]), state["arguments"])


def tune(desc: _Descriptor) -> _Descriptor:
    """Times the best few plans of every permitted implementation, and gives a descriptor with the quickest.

    The outcome is kept in the cache folder, and later descriptors of the same problem on this machine follow it.

    Parameters
    ----------
    desc : ConvDesc or ConvTransposeDesc
        The pass to tune. It stays as it is.

    Examples
    --------
    >>> "measured" in convprim.tune(convprim.ConvDesc(np.ones((1, 2, 37)), np.ones((5, 2, 3)))).explain()
    True
    """
    if not isinstance(desc, Descriptor):
        raise ArgumentError(f"tune takes a ConvDesc or a ConvTransposeDesc, not a {type(desc).__name__}")
    return desc._create(desc._purpose, desc._arguments, measures=True)


def _placed(spec: Spec) -> Spec:
    return Spec(spec.shape, spec.dtype, device=gpus.current_name()) if spec.device == "cuda" else spec


def _given(scope: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in scope.items() if name not in ("self", "unknown")} | scope["unknown"]  # type: ignore[no-any-return]


class ConvDesc(Descriptor):
    """Describes a 1D, 2D or 3D convolution: checks it, and picks an implementation and a plan for `Primitive` to run.

    Parameters
    ----------
    src, weights, bias : array or Spec
        The input, the filters, and optionally one value per output channel. Only shapes, types and devices are kept.
    stride, dilation : int, or one per spatial axis
        The step between windows, and between a filter's taps. Dilation 1 is dense.
    padding : int, one int or (before, after) per axis, or {"valid", "same", "same_lower", "full", "causal"}
        Negative padding crops. "same" gives ceil(size / stride) outputs, and pads any odd one after, not before as
        "same_lower" does. "full" pads both sides by the dilated filter's size less 1, and "causal" only the start.
    groups : int
        Splits the channels into this many independent convolutions. The weights' I axis holds one group's inputs.
    padding_mode : {"zeros", "reflect", "symmetric", "edge", "wrap"}
        What the padding holds. The last four are `np.pad`'s.
    flip : bool
        False is cross-correlation, as in deep learning. True reverses the filter, as `np.convolve` does.
    layout, weights_layout : str
        The axes of src and dst: "NCX", "NXC", or blocked "NCX4c", "NCX8c" and so on to "NCX64c". Those of the weights:
        "OIX", "OXI" or "XIO". N is the batch, C the channels, O and I output and input channels, X the spatial axes.
    dst_dtype : dtype, optional
        The result's type: by default src's, but for 8-bit inputs int32, or float32 with `quant`.
    post_ops : sequence of results of `convprim.post`'s functions
        Up to 32 element-wise steps that run after the bias, inside the kernel.
    quant : Quant, optional
        The scales and zero points of 8-bit inputs.
    fpmath : {"strict", "tf32", "bf16"}
        How far float32 operands may be rounded, for speed.
    algorithm : {"direct", "auto"}
        "direct" makes each output a plain sum over its window. "auto" also permits the FFT, and on the CPU
        Winograd. Both round differently, and spread a NaN beyond its window.
    scatter_rows : int, optional
        Makes `out` a table of this many rows, to which `scatter` sends the output pixels; see `Primitive.execute`.
    backend : {"auto", "cpu", "cuda", "fastest"}, optional
        Where to run. "auto", the default, is where the arrays are; the others copy arrays as needed.
    impl : str, optional
        The implementations to permit, as names or patterns in order of preference: "cpu:direct,cpu:*".
    scratchpad_limit : int or str, optional
        The most temporary memory that the plan may use, in bytes or like "64MiB".
    threads : int, optional
        How many CPU threads to plan for; by default `get_num_threads()`.

    Examples
    --------
    >>> convprim.ConvDesc(np.ones((8, 3, 32, 32)), np.ones((16, 3, 3, 3)), stride=2, padding="same").dst
    Spec((8, 16, 16, 16), 'float64', device='cpu')
    """

    __module__ = "convprim"
    _transposed = False

    def __init__(
        self,
        src: Any,
        weights: Any,
        bias: Any = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int | Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        flip: bool = False,
        layout: str = "NCX",
        weights_layout: str = "OIX",
        dst_dtype: Any = None,
        post_ops: Sequence[PostOp] = (),
        quant: Quant | None = None,
        fpmath: str = "strict",
        algorithm: str = "direct",
        scatter_rows: int | None = None,
        backend: str | None = None,
        impl: str | None = None,
        scratchpad_limit: int | str | None = None,
        threads: int | None = None,
        **unknown: Any,
    ) -> None:
        self._plan(Purpose("forward"), _given(locals()))


class ConvTransposeDesc(Descriptor):
    """Describes a transposed convolution: the adjoint of the one with the same `.padding`, plus bias and post-ops.

    Parameters
    ----------
    src, weights, bias, stride, dilation, groups, flip, layout, dst_dtype, post_ops, quant, fpmath, algorithm
        As in `ConvDesc`.
    padding, output_padding
        `padding` crops the output; "same" leaves size * stride, and "full" and "causal" are errors. `output_padding`,
        an int or one per axis, lengthens the output's end by less than max(stride, dilation).
    weights_layout : {"IOX", "IXO", "XOI"}
        The axes of the weights. O holds one group's outputs.
    scatter_rows, backend, impl, scratchpad_limit, threads
        As in `ConvDesc`.

    Examples
    --------
    >>> convprim.ConvTransposeDesc(np.ones((8, 16, 10)), np.ones((16, 3, 4)), stride=2, padding="same").dst.shape
    (8, 3, 20)
    """

    __module__ = "convprim"
    _transposed = True

    def __init__(
        self,
        src: Any,
        weights: Any,
        bias: Any = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int | Sequence[int]] = 0,
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        flip: bool = False,
        layout: str = "NCX",
        weights_layout: str = "IOX",
        dst_dtype: Any = None,
        post_ops: Sequence[PostOp] = (),
        quant: Quant | None = None,
        fpmath: str = "strict",
        algorithm: str = "direct",
        scatter_rows: int | None = None,
        backend: str | None = None,
        impl: str | None = None,
        scratchpad_limit: int | str | None = None,
        threads: int | None = None,
        **unknown: Any,
    ) -> None:
        self._plan(Purpose("forward"), _given(locals()))

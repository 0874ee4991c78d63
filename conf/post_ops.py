"""One step of the epilogue that runs on the wide accumulator."""

from dataclasses import dataclass

from convprim.conf.dtypes import DType

MAX_POST_OPS = 32
PER = ("element", "channel", "sample_channel", "tensor")


@dataclass(frozen=True, repr=False)
class PostOp:
    """Made by the functions of `convprim.post`."""

    kind: str  # the name of that function
    constants: tuple[tuple[str, float], ...] = ()  # by keyword; kernels see them as alpha and beta
    operand: str | None = None
    per: str = "element"
    dtype: DType | None = None

    @property
    def alpha_beta(self) -> tuple[float, float]:
        alpha, beta, *_ = (*(value for _, value in self.constants), 0.0, 0.0)
        return alpha, beta

    @property
    def keywords(self) -> dict[str, object]:
        """What the function named `kind` takes to make this post-op again."""
        if self.operand is None:
            return dict(self.constants)
        dtype = None if self.dtype is None else self.dtype.name
        return {"name": self.operand, "per": self.per, **dict(self.constants), "dtype": dtype}

    def __repr__(self) -> str:
        return f"post.{self.kind}({', '.join(f'{key}={value!r}' for key, value in self.keywords.items())})"

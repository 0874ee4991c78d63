"""One step of the epilogue that runs on the wide accumulator."""

from dataclasses import dataclass

MAX_POST_OPS = 32
PER = ("element", "channel", "sample_channel", "tensor")


@dataclass(frozen=True, repr=False)
class PostOp:
    """Made by the functions of `convprim.post`."""

    kind: str
    constants: tuple[tuple[str, float], ...] = ()  # by keyword; kernels see them as alpha and beta
    operand: str | None = None
    per: str = "element"
    dtype: str | None = None

    @property
    def alpha_beta(self) -> tuple[float, float]:
        alpha, beta, *_ = (*(value for _, value in self.constants), 0.0, 0.0)
        return alpha, beta

    @property
    def recipe(self) -> tuple[str, dict[str, object]]:
        """The function of `convprim.post` that makes this post-op, and its keywords."""
        if self.kind == "gelu_tanh":
            return "gelu", {"approximate": "tanh"}
        if self.operand is None:
            return self.kind, dict(self.constants)
        common = {"name": self.operand, "dtype": self.dtype}
        return self.kind, {**common} if self.kind == "prelu" else {**common, "per": self.per, **dict(self.constants)}

    def __repr__(self) -> str:
        function, keywords = self.recipe
        return f"post.{function}({', '.join(f'{key}={value!r}' for key, value in keywords.items())})"

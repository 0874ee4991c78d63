"""How float32 reaches 16-bit tensor cores. See limbs.cuh."""

from convprim_conf.problem import FLOAT32, Problem

_LIMBS = {"strict": 3, "tf32": 2, "bf16": 1}


def limb_count(problem: Problem) -> int:
    """0 for other types."""
    return _LIMBS[problem.fpmath] if problem.src.dtype == FLOAT32 else 0


def limb_products(limbs: int) -> int:
    return max(1, limbs * (limbs + 1) // 2)

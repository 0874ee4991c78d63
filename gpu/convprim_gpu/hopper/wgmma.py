"""Writes the wrapper of one `wgmma` instruction, since PTX names each of its accumulator registers."""

import functools

from convprim_conf.problem import DType

_KINDS = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32", "int8": "s8", "uint8": "u8"}


@functools.cache
def wrapper(a: DType, b: DType, width: int, *, limbs: bool, transposed: tuple[bool, bool] = (False, False)) -> str:
    """`multiply_add(sums, a, b, keep)`. B is a descriptor, and so is A, unless it is a limb in registers."""
    count = width // 2
    itemsize, kinds = (2, "bf16.bf16") if limbs else (a.itemsize, f"{_KINDS[a.name]}.{_KINDS[b.name]}")
    sum_kind, sum_type, constraint = ("s32", "u32", "r") if itemsize == 1 else ("f32", "float", "f")
    sums = ", ".join(f"%{index}" for index in range(count))
    bindings = ", ".join(f'"+{constraint}"(sums[{index}])' for index in range(count))
    if limbs:
        a_parameter, a_bindings = "const u32 (&a)[4]", ", ".join(f'"r"(a[{index}])' for index in range(4))
        a_operand = "{" + ", ".join(f"%{count + 2 + index}" for index in range(4)) + "}"
    else:
        a_parameter, a_bindings, a_operand = "u64 a", '"l"(a)', f"%{count + 2}"
    # Floats take a sign for each operand, and 16-bit ones a transposition for each that is in shared memory.
    options = ", 1, 1" * (itemsize > 1) + "".join(f", {flag:d}" for flag in transposed[limbs:] if itemsize == 2)
    return f"""
__device__ inline void multiply_add({sum_type} (&sums)[{count}], {a_parameter}, u64 b, bool keep) {{
  asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{count + 1}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k{32 // itemsize}.{sum_kind}.{kinds} "
               "{{{sums}}}, {a_operand}, %{count}, keep{options}; }}"
               : {bindings} : "l"(b), "r"(int(keep)), {a_bindings});
}}"""

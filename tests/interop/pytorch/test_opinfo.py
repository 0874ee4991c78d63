"""PyTorch's own samples for its convolutions, under enable(fallback=False)."""

import pytest
import torch
from helpers import run_python

# In a process of its own, since importing PyTorch's test suite freezes the switches of torch.backends.
SCRIPT = """
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from convprim.interop import torch as ours

def results(op, sample, dtype):
    arguments = [sample.input, *sample.args]
    arguments = [one.detach().to(dtype).requires_grad_() if torch.is_tensor(one) else one for one in arguments]
    output = op(*arguments, **sample.kwargs)
    slope = (torch.arange(output.numel(), device=output.device) % 5 - 2).reshape(output.shape).to(output)
    return [output, *torch.autograd.grad(output, list(filter(torch.is_tensor, arguments)), slope)]

with torch.backends.__allow_nonbracketed_mutation():
    torch.backends.cudnn.allow_tf32 = False
ops = [op for op in op_db if op.name.startswith("nn.functional.conv")]
assert len(ops) == 6
for op in ops:
    for sample in op.sample_inputs(device, dtype):
        exact = results(op, sample, torch.complex128 if dtype.is_complex else torch.float64)
        theirs = results(op, sample, dtype)
        with ours.enable(fallback=False):
            found = results(op, sample, dtype)
        for one, their, wanted in zip(found, theirs, exact, strict=True):
            assert (one.dtype, one.stride()) == (their.dtype, their.stride())
            assert (one - wanted).norm() <= 8 * torch.finfo(dtype).eps * wanted.norm(), (op.name, sample)
    for bad in op.error_inputs(device) if op.error_inputs_func else ():
        messages = []
        for switch in (ours.disable, lambda: ours.enable(fallback=False)):
            switch()
            try:
                op(bad.sample_input.input, *bad.sample_input.args, **bad.sample_input.kwargs)
            except bad.error_type as error:
                messages.append(str(error))
        ours.disable()
        assert len(messages) == 2 and len(set(messages)) == 1, messages
rows = ours.report()
assert len(rows) > 100 and all(row.runs != "PyTorch" for row in rows), rows
"""


@pytest.mark.parametrize(
    ("device", "dtypes"),
    [
        ("cpu", "float64 float32 bfloat16 float16 complex64"),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("float32", "bfloat16")),
    ],
    indirect=["device"],
)
def test_samples_and_their_gradients(device, dtypes):
    types = [getattr(torch, name) for name in dtypes.split()]
    done = run_python(f"import torch\ndevice = {device!r}\nfor dtype in {types}:\n    exec({SCRIPT!r})")
    assert done.returncode == 0, done.stderr

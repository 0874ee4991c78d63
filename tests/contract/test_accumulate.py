"""Backward passes that add into `out`."""

import numpy as np
import pytest
from helpers import POINTWISE, check_against_reference, random_cases_for

import convprim
from convprim import ConvDesc, Primitive
from convprim.cli.repertoires import describe_on


def test_accumulate(impl, takes, dtype):
    for index, case in enumerate([POINTWISE, *random_cases_for(impl, seed=43, count=12)]):
        for pass_ in takes.passes[1:]:
            desc = describe_on(impl, case, pass_, dtype, takes.layout_for(("NCX", "NXC")[index % 2]), bias=True)
            check_against_reference(getattr(desc, pass_)(accumulate=True))


def test_accumulate_adds_and_needs_out():
    one = np.ones((1, 1, 1), np.float32)
    desc = ConvDesc(one, one, one[0, 0], impl="cpu:reference")
    data, weights = Primitive(desc.backward_data(accumulate=True)), Primitive(desc.backward_weights(accumulate=True))
    assert data.execute(2 * one, weights=3 * one, out=10 * one).item() == 16
    assert [part.item() for part in weights.execute(2 * one, src=3 * one, out=(10 * one, 20 * one[0, 0]))] == [16, 22]
    with pytest.raises(convprim.ArgumentError, match="adds into out, so pass it"):
        data.execute(one, weights=one)
    with pytest.raises(convprim.ArgumentError, match=r"adds into out\[1\]"):
        weights.execute(one, src=one, out=(10 * one, None))

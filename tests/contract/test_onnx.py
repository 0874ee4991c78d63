"""Every node test that the onnx package generates for its four convolutions."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node
from onnx.reference import ReferenceEvaluator

import convprim
from convprim import Quant, testing

OPERATORS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")
for operator in OPERATORS:
    importlib.import_module(f"onnx.backend.test.case.node.{operator.lower()}")  # which generates its cases
CASES = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in OPERATORS]
AUTO_PAD = {b"SAME_UPPER": "same", b"SAME_LOWER": "same_lower", b"VALID": "valid"}


def run(operation, inputs, **keywords):
    attributes = {one.name: onnx.helper.get_attribute_value(one) for one in operation.attribute}
    rank = inputs[0].ndim - 2
    pads = attributes.get("pads", [0] * 2 * rank)
    keywords |= {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
        "padding": AUTO_PAD.get(attributes.get("auto_pad"), list(zip(pads[:rank], pads[rank:], strict=True))),
    }
    if operation.op_type == "Conv":
        return convprim.conv(*inputs, **keywords)
    if operation.op_type == "ConvTranspose":
        keywords["output_padding"] = attributes.get("output_padding", 0)
        if "output_shape" in attributes:
            uncropped = convprim.ConvTransposeDesc(*inputs, **keywords | {"padding": 0}).dst.shape[2:]
            totals = np.subtract(uncropped, attributes["output_shape"])
            keywords["padding"] = [(total - total // 2, total // 2) for total in totals]
        return convprim.conv_transpose(*inputs, **keywords)
    if operation.op_type == "ConvInteger":
        quant = Quant(**dict(zip(("src_zero_point", "weights_zero_point"), inputs[2:], strict=False)))
        return convprim.conv(*inputs[:2], quant=quant, dst_dtype="int32", **keywords)
    src, src_scale, src_zero, weights, weights_scale, weights_zero, dst_scale, dst_zero, *bias = inputs
    quant = Quant(
        src_scale=src_scale,
        src_zero_point=src_zero,
        weights_scale=weights_scale,
        weights_zero_point=weights_zero,
        dst_scale=dst_scale,
        dst_zero_point=dst_zero,
    )
    return convprim.conv(src, weights, *bias, quant=quant, dst_dtype=dst_zero.dtype, **keywords)


def test_the_cases_were_found():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPERATORS)
    assert len(CASES) >= 20


@pytest.mark.parametrize(
    "name", ["cpu:reference", "cpu:gemm", "cpu:direct", pytest.param("cuda:*", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, name):
    for inputs, (expected,) in case.data_sets:
        result = run(case.model.graph.node[0], inputs, impl=name)
        assert result.dtype == expected.dtype
        testing.assert_close(result, expected)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (1, 2), (2, 5)])
def test_transposed_same_padding_is_split_as_in_onnx(auto_pad, taps, stride):
    inputs = np.float32([[[1, 2, 3]]]), np.arange(1, taps + 1, dtype=np.float32).reshape(1, 1, -1)
    operation = onnx.helper.make_node("ConvTranspose", ["x", "w"], ["y"], auto_pad=auto_pad, strides=[stride])
    (expected,) = ReferenceEvaluator(operation).run(None, dict(zip("xw", inputs, strict=True)))
    testing.assert_close(run(operation, inputs), expected)

"""ONNX's own node tests: each must give the right result or be refused when compiling."""

import re
import warnings
import zlib
from functools import cache

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.backend.test.case.node import collect_testcases
from packaging.version import Version

from vulkite import ModelError
from vulkite.adapters import onnx_backend

AT_LEAST = 750


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [case for case in collect_testcases(None) if "_expanded" not in case.name]
    # Before 1.24, these expect corners at a fractional length, which ONNX Runtime never gave.
    outdated = (
        "downsample_scales_(linear|cubic)_align_corners"
        if Version(onnx.__version__) < Version("1.24")
        else "^$"
    )
    return [case for case in found if not re.search(outdated, case.name)]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def passes(case):
    prepared = onnx_backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        try:
            results = prepared.run([as_array(x) for x in inputs])
        except ModelError:
            assert prepared.model is None
            return False
        if case.name == "test_attention_4d_causal_fp16":
            # Its own answer is rounded after every op, and is further from exact than ours.
            exact = F.scaled_dot_product_attention(
                *(torch.tensor(x).double() for x in inputs), is_causal=True
            )
            expected = [exact.half().numpy()]
        for ours, theirs in zip(results, map(as_array, expected), strict=True):
            np.testing.assert_allclose(
                ours, theirs, case.rtol, case.atol, err_msg=case.name, strict=True
            )
    return True


def count_passing(chosen):
    passed, wrong = 0, []
    for case in chosen:
        try:
            passed += passes(case)
        except AssertionError as failure:
            wrong.append(str(failure))
    assert not wrong, "\n".join(wrong)
    print(f"{passed} of {len(chosen)} pass, and the rest are refused")
    return passed


def test_a_sample():
    assert (
        count_passing([case for case in cases() if zlib.crc32(case.name.encode()) % 4 == 0])
        >= AT_LEAST / 4
    )


@pytest.mark.full
def test_all():
    assert count_passing(cases()) >= AT_LEAST

import sys
import types

import onnx
import onnxruntime
import pytest

import vulkite
from tests.support import assert_matches, node, onnx_model, random


@pytest.fixture
def two_outputs():
    proto = onnx_model(
        [node("Neg", "x", "a"), node("ArgMax", "x", "b", axis=1)], {"x": ["N", 3]}, outputs="a b"
    )
    proto.producer_name = "by hand"
    onnx.helper.set_model_props(proto, {"character": "abc"})
    return onnx.shape_inference.infer_shapes(proto).SerializeToString()


def test_a_session_answers_as_onnx_runtimes_does(two_outputs):
    arguments = two_outputs, onnxruntime.SessionOptions(), ["CPUExecutionProvider"]
    ours, theirs = vulkite.InferenceSession(*arguments), onnxruntime.InferenceSession(*arguments)
    for names in None, ["b"], ["b", "a"]:
        assert_matches(*(session.run(names, {"x": random(4, 3)}) for session in (ours, theirs)))
    for method in "get_inputs", "get_outputs":
        listed = [[(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs)]
        assert listed[0] == listed[1]
    for field in "custom_metadata_map", "producer_name", "graph_name":
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == ["VulkiteExecutionProvider"]
    with pytest.raises(vulkite.InputError, match="no output 'c'"):
        ours.run(["c"], {"x": random(4, 3)})


def test_patching_reaches_earlier_imports_and_can_be_undone(two_outputs, monkeypatch):
    library, original = types.ModuleType("library"), onnxruntime.InferenceSession
    library.InferenceSession = original
    monkeypatch.setitem(sys.modules, "library", library)
    with vulkite.patch_onnxruntime(precision="fp16"):
        session = library.InferenceSession(two_outputs, providers=["CPUExecutionProvider"])
        assert isinstance(session, vulkite.InferenceSession)
        assert isinstance(session, onnxruntime.InferenceSession)
    assert library.InferenceSession is onnxruntime.InferenceSession is original

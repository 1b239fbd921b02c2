"""Model files, whole and damaged."""

import json
import pickle
import zipfile

import onnx
import pytest
import torch
from torch import nn

import vulkite
from tests.support import assert_matches, node, onnx_model, random, run_onnxruntime

X = random(1, 3, 6, 6)


def conv(**options):
    return onnx_model(
        node("Conv", "x w b"), {"x": X}, {"w": random(8, 3, 3, 3), "b": random(8)}, **options
    )


def test_weights_in_a_side_file(tmp_path):
    path, side = tmp_path / "m.onnx", tmp_path / "m.onnx.data"
    onnx.save(conv(), path, save_as_external_data=True, location=side.name, size_threshold=0)
    assert_matches(vulkite.compile(path)(X), run_onnxruntime(conv(), {"x": X}))
    for damage in lambda: side.write_bytes(side.read_bytes()[:100]), side.unlink:
        damage()
        with pytest.raises(vulkite.ModelError, match=r"m\.onnx\.data"):
            vulkite.compile(path)


def test_side_files_stay_inside_the_models_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "other").write_bytes(bytes(4096))
    proto = conv()
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "../other", 0, 864)
    proto.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(vulkite.ModelError, match="Cannot read the weights"):
        vulkite.compile(tmp_path / "model/m.onnx")


def test_weights_that_are_also_listed_as_inputs(recwarn):
    proto = conv(opset=8)
    proto.ir_version = 3
    for weight in proto.graph.initializer:
        proto.graph.input.append(
            onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
    model = vulkite.compile(proto)
    assert [port.name for port in model.inputs] == ["x"]
    assert_matches(model(X), run_onnxruntime(conv(), {"x": X}))
    assert not recwarn


def test_an_output_that_is_listed_twice_comes_back_twice():
    first, second = vulkite.compile(onnx_model(node("Neg", "x"), {"x": X}, outputs="y y"))(X)
    assert_matches([first, second], [-X, -X])


def test_metadata_is_kept():
    proto = conv()
    onnx.helper.set_model_props(proto, {"names": "cat, dog"})
    assert vulkite.compile(proto).metadata == {"names": "cat, dog"}


def test_nodes_may_be_out_of_order():
    assert (
        vulkite.compile(onnx_model([node("Neg", "t"), node("Abs", "x", "t")], {"x": X}))(X).max()
        <= 0
    )


@pytest.fixture
def saved(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).requires_grad_(False)
    example, dynamic = torch.randn(2, 3, 6, 6), [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(
        torch.export.export(module, (example,), dynamic_shapes=dynamic), tmp_path / "m.pt2"
    )
    return tmp_path / "m.pt2", module(torch.tensor(X))


def edited(path, ending, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    name = next((name for name in entries if name.endswith(ending)), f"m/{ending}")
    entries[name] = change(entries.get(name, b""))
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return path


def with_fields(**fields):
    return lambda data: json.dumps({**json.loads(data), **fields})


def test_a_renamed_pt2(saved):
    path, expected = saved
    assert_matches(vulkite.compile(path.rename(path.with_name("my model.bin")))(X), expected)


def test_an_unknown_schema_version_is_named(saved):
    path = edited(saved[0], "model.json", with_fields(schema_version={"major": 99, "minor": 0}))
    with pytest.raises(vulkite.UnsupportedError, match=r"version 99.*reads version \d"):
        vulkite.compile(path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_sample_inputs_and_guards_are_never_run(saved, tmp_path):
    marker = tmp_path / "ran"
    edited(saved[0], "sample_inputs/model.pt", lambda _: pickle.dumps(MakesAFolder(marker)))
    edited(
        saved[0],
        "model.json",
        with_fields(guards_code=[f"__import__('os').mkdir({str(marker)!r})"]),
    )
    assert_matches(vulkite.compile(saved[0])(X), saved[1])
    assert not marker.exists()


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        (
            "model.json",
            lambda data: data.replace(b'"Symbol(', b'"print(1) or Symbol('),
            "not plain data",
        ),
        (
            "model.json",
            lambda data: data.replace(b'"Symbol(', b"\"Max('print(1)') + Symbol("),
            "not plain data",
        ),
        (
            "model.json",
            lambda data: data.replace(b"torch.ops.aten.relu.default", b"torch.os.getpid"),
            "not plain data",
        ),
        (
            "weights_config.json",
            lambda data: data.replace(b'"use_pickle": false', b'"use_pickle": true'),
            "pickle",
        ),
        ("data/aotinductor/model/model.so", lambda _: b"", "compiled code"),
    ],
)
def test_a_pt2_that_could_run_code_is_refused(saved, ending, change, message):
    with pytest.raises(vulkite.UnsupportedError, match=message):
        vulkite.compile(edited(saved[0], ending, change))

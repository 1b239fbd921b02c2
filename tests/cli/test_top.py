"""`run --top` and `--labels`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from scipy.special import expit, softmax

from tests.cli.test_cli import save_identity, strict_json
from tests.support import node, onnx_model, run_onnxruntime

# The first row could pass for probabilities.
X = np.float32([[0.2, 0.5, 0.3, 0.0, 0.0], [2.0, -1.5, 0.25, 1.0, -3.0]])
FP16 = ["--precision", "fp16"]
CONSTANTS = {
    "eye": np.eye(5, dtype="f"),
    "step": np.float32(1 / 255),
    "coarse": np.float32(1 / 32),
    "zero": np.uint8(0),
    "lowest": np.int8(-128),
    "middle": np.int8(0),
    "half": np.float32(0.5),
    "one": np.float32(1),
    "six": np.float32(6),
    "hundred": np.float32(100),
    "shape": [2, 5, 1, 1],
    "crops": [2, 1, 5],
    "thirty": [2, 30, 5],
    "second": [1],
    "end": [5],
}


def chain(text):
    """Each op reads the one before, and then the values named. `t` is the logits."""
    nodes, last = [node("MatMul", "x eye", "t")], "t"
    steps = text.split(", ") if text else []
    for number, step in enumerate(steps):
        op, *others = step.split()
        names = [each for each in others if "=" not in each]
        attributes = {key: int(n) for key, n in (each.split("=") for each in others if "=" in each)}
        inputs = names if "_" in names else ["_", *names]
        nodes.append(
            node(op, " ".join(last if x == "_" else x for x in inputs), f"v{number}", **attributes)
        )
        last = f"v{number}"
    return onnx_model([*nodes, node("Identity", last)], {"x": X}, CONSTANTS)


def scores(command, *args):
    [result] = strict_json(command("run", *args, "--top", "9", "--json"))["results"]
    for best in result["top"]:
        assert [e["score"] for e in best] == sorted((e["score"] for e in best), reverse=True)
    return [[e["score"] for e in sorted(best, key=lambda e: e["class"])] for best in result["top"]]


def as_logits(y):
    return softmax(y, 1)


MODELS = {
    "": as_logits,
    "Relu": as_logits,
    "Tanh": as_logits,
    "Exp": as_logits,
    "Sigmoid, Mul t": as_logits,
    "Sigmoid, Mul six": as_logits,
    "Softmax, MatMul eye": as_logits,
    "Softmax, Add t": as_logits,
    "QuantizeLinear coarse middle, DequantizeLinear coarse middle": as_logits,
    "Softmax": np.asarray,
    "Sigmoid": np.asarray,
    "HardSigmoid": np.asarray,
    "Sigmoid, Sub one _": np.asarray,
    "Softmax, Reshape shape, Cast to=10": np.asarray,
    "Sigmoid, Cast to=10, Cast to=1": np.asarray,
    "Softmax, Slice second end second": np.asarray,
    "Softmax, Concat v0 axis=1, Slice second end second": np.asarray,
    "Softmax, Sigmoid, Add v0, Mul half": np.asarray,
    "Softmax, Sigmoid, Mul v0": np.asarray,
    "Reshape crops, Expand thirty, Softmax, ReduceMean second": np.asarray,
    "Exp, ReduceSum second, Div v0 _": np.asarray,
    "LogSoftmax, Exp": np.asarray,
    "Softmax, QuantizeLinear step zero, DequantizeLinear step zero": np.asarray,
    "Sigmoid, QuantizeLinear step lowest, Reshape shape, DequantizeLinear step lowest": np.asarray,
    "Softmax, QuantizeLinear step zero": lambda y: y / 255,
    "Sigmoid, QuantizeLinear step lowest": lambda y: (y + 128) / 255,
    "Softmax, Mul hundred": lambda y: y / 100,
    "LogSoftmax": np.exp,
    "LogSoftmax, Slice second end second": np.exp,
    "Sigmoid, Log": np.exp,
    "ReduceMax second": expit,
    "Sigmoid, ReduceMax second": np.asarray,
    "QuantizeLinear coarse middle": np.asarray,
}


@pytest.mark.parametrize(("text", "plan"), [*((text, []) for text in MODELS), ("Sigmoid", FP16)])
def test_the_model_decides_what_its_scores_mean(command, text, plan):
    onnx.save(model := chain(text), "m.onnx")
    np.save("x.npy", X)
    y = run_onnxruntime(model, {"x": X}, optimize=False).astype(float).reshape(2, -1)
    command("compile", "m.onnx", *plan)
    # A half may round to either step.
    allowed = 1.01 / 255 if "step" in text else 1e-3 if plan or "to=10" in text else 1e-5
    for source in ["m.onnx", *plan], ["m.vulkite"]:
        np.testing.assert_allclose(scores(command, *source, "x.npy"), MODELS[text](y), atol=allowed)


@pytest.mark.parametrize(("name", "function"), [("sigmoid", expit), ("softmax", softmax)])
def test_a_program_from_the_first_release(command, name, function):
    """Each applies its function, and does not say so."""
    np.save("x.npy", x := X[1:, :3])
    path = Path(__file__).parent.parent / f"fixtures/format-1-{name}.vulkite"
    np.testing.assert_allclose(scores(command, str(path), "x.npy"), function(x), atol=1e-6)


def test_a_squeezed_batch_of_lone_logits(command):
    nodes = [node("ReduceMax", "x second", keepdims=0)]
    onnx.save(onnx_model(nodes, {"x": ("N", 5)}, CONSTANTS), "m.onnx")
    np.save("x.npy", X)
    np.testing.assert_allclose(scores(command, "m.onnx", "x.npy"), expit([[0.5], [2]]), atol=1e-6)


def test_a_pytorch_module_with_a_fused_sigmoid(command):
    module, x = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Sigmoid()), torch.tensor(X)
    torch.export.save(torch.export.export(module, (x,)), "m.pt2")
    np.save("x.npy", X)
    np.testing.assert_allclose(scores(command, "m.pt2", "x.npy"), module(x).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [("spam", [["25.0%", "spam"]]), ("ham\nspam", [["75.0%", "ham"], ["25.0%", "spam"]])],
)
def test_a_lone_logit_takes_one_label_or_two(command, labels, expected):
    save_identity((1, 1))
    np.save("x.npy", np.log([[1 / 3]]))
    Path("labels").write_text(labels)
    lines = command("run", "same.onnx", "x.npy", "--labels", "labels").splitlines()
    assert [line.split() for line in lines[1:]] == expected


def test_labels_keep_their_spaces_and_joiners_but_no_control_codes(command):
    save_identity((1, 2))
    np.save("x.npy", [[1.0, 0.0]])
    Path("labels").write_text("great\xa0white\u200cshark\n\x1b[32mtench", "utf-8")
    printed = command("run", "same.onnx", "x.npy", "--labels", "labels")
    assert "great\xa0white\u200cshark" in printed
    assert r"\x1b[32mtench" in printed


def test_scores_that_are_not_finite(command):
    save_identity((2, 2))
    np.save("x.npy", [[np.nan, 1], [0, np.inf]])
    [result] = strict_json(command("run", "same.onnx", "x.npy", "--top", "1", "--json"))["results"]
    assert [(e["class"], e["score"]) for [e] in result["top"]] == [(0, None), (1, 1)]


def test_a_class_index_is_not_taken_for_a_score(command):
    onnx.save(chain("ArgMax axis=1"), "m.onnx")
    np.save("x.npy", X)
    assert "indices" in command("run", "m.onnx", "x.npy", "--top", "1", status=1)

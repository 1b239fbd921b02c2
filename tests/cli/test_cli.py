import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import skimage.data
import torch
from PIL import Image

import vulkite
from bench import architectures, models
from tests.support import error, node, onnx_model, random, run_onnxruntime
from vulkite.cli import devices, self_test
from vulkite.graph import reductions
from vulkite.graph.passes import PASSES

PHOTO = Image.fromarray(skimage.data.chelsea()).resize((24, 16))


def strict_json(text):
    return json.loads(text, parse_constant=lambda bare: pytest.fail(f"{bare} is not JSON"))


def save_identity(shape=(1, 3, "H", "W")):
    onnx.save(onnx_model(node("Identity", "x"), {"x": shape}), "same.onnx")


def test_devices(command):
    assert vulkite.devices()[0].name in command("devices")
    with open("target.json", "w") as file:
        file.write(command("devices", "--json"))
    save_identity()
    PHOTO.save("a.png")
    assert "y: [1, 3, 16, 24]" in command("run", "same.onnx", "a.png", "--target", "target.json")


def test_normalising_and_saving(command):
    save_identity((1, 16, 24, 3))
    PHOTO.save("a.png")
    command(
        "run", "same.onnx", "a.png", "--mean", "0.1, 0.2, 0.3", "--std", "0.5", "--bgr", "-o", "out"
    )
    expected = ((np.asarray(PHOTO) / 255 - [0.1, 0.2, 0.3]) / 0.5)[None, ..., ::-1]
    np.testing.assert_allclose(np.load("out/a.png.npy"), expected, atol=1e-6)


def test_images_as_people_have_them(command, tmp_path):
    save_identity()
    folder, grey = tmp_path / "my photos", PHOTO.convert("L")
    folder.mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    PHOTO.rotate(90, expand=True).save(
        folder / "Café 1.JPG", exif=turned, quality=100, subsampling=0
    )
    PHOTO.convert("CMYK").save(folder / "cmyk.tif")
    PHOTO.convert("RGBA").save(folder / "[bold]alpha.png")
    PHOTO.quantize(256).save(folder / "palette.gif")
    grey.save(folder / "grey.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(folder / "grey16.png")
    (folder / "broken.jpg").write_bytes(b"not a picture")
    (folder / "notes.txt").write_text("ignored")
    printed = command("run", "same.onnx", str(folder), "-o", "out", status=1)
    assert "broken.jpg: It cannot be read" in printed
    assert "[bold]alpha.png" in printed
    assert "notes.txt: .txt is not a supported" in printed
    results = sorted((tmp_path / "out").glob("*.npy"))
    assert len(results) == 6
    for path in results:
        shown = {"grey": grey, "pale": PHOTO.quantize(256)}.get(path.name[:4], PHOTO)
        expected = np.asarray(shown.convert("RGB")) / 255
        assert error(np.load(path)[0].transpose(1, 2, 0), expected) < 0.02, path.name


@pytest.mark.parametrize("text", ["cat\n[red]dog\nfox", "\ufeffcat\r\n[red]dog \r\nfox\r\n\r\n"])
def test_top_labels(command, tmp_path, text):
    save_identity((1, 3))
    np.save("scores.npy", np.log([[2.0, 5.0, 3.0]]))
    (tmp_path / "labels.txt").write_bytes(text.encode())
    lines = command(
        "run", "same.onnx", "scores.npy", "--labels", "labels.txt", "--top", "2"
    ).splitlines()
    assert [line.split() for line in lines[1:]] == [["50.0%", "[red]dog"], ["30.0%", "fox"]]


def test_several_inputs_and_outputs(command):
    onnx.save(
        onnx_model(
            [node("Sub", "a b", "../y"), node("Neg", "a", "z")],
            {"a": [2], "b": [2]},
            outputs="../y z",
        ),
        "m.onnx",
    )
    np.save("a.npy", [5.0, 6.0])
    np.save("b.npy", [1.0, 1.0])
    np.savez("both.npz", b=[1.0, 1.0], a=[5.0, 6.0])
    for files in ["a.npy", "b.npy"], ["both.npz"]:
        [report] = json.loads(command("run", "m.onnx", *files, "-o", "out", "--json"))["results"]
        assert [np.load(path).tolist() for path in report["saved"]] == [[4, 5], [-5, -6]]
        assert all(path.startswith("out") and "/../" not in path for path in report["saved"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("missing.onnx a.npy", "Cannot read missing.onnx"),
        ("same.onnx missing.png", "No such file"),
        ("same.onnx wide.npy", "must be float32 [1, 3], but it is float32 [1, 4]"),
        ("same.onnx a.npy --labels two.txt", "3 classes, but there are 2 labels"),
        ("same.onnx a.npy --labels wide.txt", "not UTF-8"),
        ("same.onnx a.npy --mean red", "--mean takes numbers"),
        ("same.onnx a.npy --shape 1,3", "--shape takes NAME="),
        ("same.onnx a.npy a.npy.npy -o .", "would overwrite an input"),
    ],
)
def test_a_mistake_is_one_clear_line(command, tmp_path, args, message):
    save_identity((1, 3))
    for name, width in ("a", 3), ("a.npy", 3), ("wide", 4):
        np.save(f"{name}.npy", random(1, width))
    (tmp_path / "two.txt").write_text("a\nb")
    (tmp_path / "wide.txt").write_text("a\nb\nc", "utf-16")
    [line] = command("run", *args.split(), status=1).splitlines()
    assert message in line


def test_quantizing_a_detector_keeps_its_scores(command, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "chelsea", "coffee", "astronaut":
        Image.fromarray(getattr(skimage.data, name)()).save(f"photos/{name}.jpg")
    (tmp_path / "photos/broken.png").write_text("")
    module = models.with_real_statistics(architectures.Detector(width=4, classes=3), (3, 64, 64))
    models.export_onnx(module, torch.randn(1, 3, 64, 64), "det.onnx")
    report = json.loads(
        command(
            "quantize",
            "det.onnx",
            "--calibrate",
            "photos",
            "--imagenet",
            "--exclude",
            "/stem/stem.0/*",
            "--json",
        )
    )
    assert any("Softmax" in name for name in report["float_nodes"])
    assert report["bytes"] == (tmp_path / "det.int8.onnx").stat().st_size
    (tmp_path / "photos/broken.png").unlink()
    results = []
    for name in "det", "det.int8":
        command("run", f"{name}.onnx", "photos", "--imagenet", "-o", name)
        results.append(np.concatenate([*map(np.load, sorted((tmp_path / name).glob("*.npy")))]))
    exact, quantized = results
    assert [*report["errors"].values()] == [pytest.approx(error(quantized, exact), rel=0.25)]
    # On the boxes' scale, every score would be 0 or 1 step.
    assert len(np.unique(quantized[:, 4:])) > 100
    layers = [step.dtype for step in vulkite.compile("det.int8.onnx").steps if "conv" in step.op]
    assert layers == ["fp32"] + ["int8"] * (len(layers) - 1)
    assert "already quantized" in command(
        "quantize", "det.int8.onnx", "--calibrate", "photos", status=1
    )
    assert "no value 'nothing'" in command(
        "quantize", "det.onnx", "--calibrate", "photos", "--exclude", "nothing", status=1
    )


NAME = "<script>document.title='ran'</script>[/bold]"


def save_layers(gain=1.0):
    nodes = [node("Conv", "x a", "t", name=NAME), node("Conv", "t b", name="second")]
    weights = {"a": gain * random(8, 3, 3, 3), "b": random(4, 8, 1, 1) / gain}
    onnx.save(onnx_model(nodes, {"x": (1, 3, 8, 8)}, weights), "m.onnx")


def test_compiling_inspecting_and_checking_a_saved_program(command, tmp_path):
    save_layers()
    assert "4 steps" in command("compile", "m.onnx", "--target", "baseline")
    assert "</script>[/bold]" in "".join(command("inspect", "m.onnx", "--dump", "dump").split())
    assert "fma" in (tmp_path / "dump/001.txt").read_text()
    assert "= conv(" in (tmp_path / "dump/00-imported.graph").read_text()
    assert len([*tmp_path.glob("dump/*.graph")]) == len(["imported", *PASSES, "bands", "layout"])
    report = json.loads(command("inspect", "m.vulkite", "--json"))
    assert (report["outputs"], report["features"]) == ({"y": "float32 [1, 4, 6, 6]"}, [])
    assert "Within" in command("verify", "m.onnx", "--record", "answers.npz")
    assert "Within" in command("verify", "m.vulkite", "--against", "answers.npz")
    assert "needs --against" in command("verify", "m.vulkite", status=1)
    assert "would overwrite" in command("compile", "m.onnx", "-o", "m.onnx", status=1)


def test_verify_names_the_layer_that_overflows(command):
    save_layers(gain=5e4)
    assert "Within" in command("verify", "m.onnx")
    printed = command("verify", "m.onnx", "--precision", "fp16", status=1)
    assert f"{NAME} (Conv)" in printed
    assert "beyond fp16" in printed


def test_verify_names_a_pytorch_layer(command):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
    module[0].weight.data *= 1e6
    torch.export.save(torch.export.export(module, (torch.ones(4, 8),)), "m.pt2")
    assert "Within" in command("verify", "m.pt2")
    printed = command("verify", "m.pt2", "--precision", "fp16", status=1)
    assert "0 (aten.linear" in printed
    assert "Within" in command(
        "verify", "m.pt2", "--precision", "fp16", *printed.splitlines()[-1].split()
    )


def test_the_self_test(command, monkeypatch):
    monkeypatch.setattr(self_test, "SECONDS", 0)
    assert "25 of 25 cases are right" in command("verify")
    assert "Without a model" in command("verify", "--precision", "fp16", status=1)
    normalize = reductions.normalize
    # A softmax along the wrong axis.
    monkeypatch.setattr(reductions, "normalize", lambda x, kind, axes: normalize(x, kind, [2]))
    assert "FAILED softmax in fp32" in command("verify", status=1)


def test_bench(command):
    save_layers()
    report = json.loads(command("bench", "m.onnx", "--seconds", "0.02", "--compare-cpu", "--json"))
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p99"]
    assert min(report["gpu_ms"], report["calls_per_second"], report["cpu_latency_ms"]["p50"]) > 0
    assert "copying and submitting" in command("bench", "m.onnx", "--seconds", "0")


def test_profile(command, tmp_path):
    save_layers()
    assert "GFLOP/s" in command(
        "profile", "m.onnx", "--seconds", "0", "--html", "p.html", "--trace", "t.json"
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events[1:3]] == [NAME, "second"]
    assert events[1]["args"]["gigaflops"] * events[1]["dur"] == pytest.approx(2 * 27 * 8 * 36 / 1e3)
    if not (browser := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [
        browser,
        *flags,
        f"--user-data-dir={tmp_path}/b",
        "--dump-dom",
        (tmp_path / "p.html").as_uri(),
    ]
    page = subprocess.run(arguments, capture_output=True, text=True, timeout=90, check=True).stdout
    assert (page.count("<rect"), page.count("<circle"), page.count("<script")) == (4, 4, 0)
    assert "<title>m.onnx on" in page


def test_why_there_is_no_gpu(tmp_path, monkeypatch):
    assert "VK_DRIVER_FILES" in devices.why_no_gpu({"VK_DRIVER_FILES": "x"}, tmp_path)
    (tmp_path / "renderD128").touch()
    assert "No installed driver" in devices.why_no_gpu({}, tmp_path)
    monkeypatch.setattr(os, "access", lambda *args: False)
    assert "usermod" in devices.why_no_gpu({}, tmp_path)


@pytest.mark.parametrize("size", [(1, 3, "H", "W"), (1, 3, 40, 48)])
def test_upscaling_in_tiles_leaves_no_seam(command, tmp_path, size):
    nodes = [
        node("Conv", "x blur", "t", group=3),
        node("Pad", "t one", "p"),
        node("Resize", "p _ two"),
    ]
    constants = {
        "blur": np.full((3, 1, 3, 3), 1 / 9, "f"),
        "one": [0, 0, 1, 1] * 2,
        "two": np.float32([1, 1, 2, 2]),
    }
    onnx.save(onnx_model(nodes, {"x": size}, constants), "m.onnx")
    (tmp_path / "in").mkdir()
    photo = PHOTO.resize((131, 77))
    photo.putalpha(200)
    photo.save("in/a.png")
    arguments = "run", "m.onnx", "in", "--picture", "--tile", "32", "-o", "out"
    command(*arguments)
    x = np.float32(photo)[None, ..., :3].transpose(0, 3, 1, 2) / 255
    expected = 255 * run_onnxruntime(onnx_model(nodes, {"x": x}, constants), {"x": x})[0].transpose(
        1, 2, 0
    )
    result = np.asarray(Image.open("out/a.png.png"))
    assert np.abs(result[..., :3] - expected).max() <= 0.51
    assert (result[..., 3] == 200).all()
    assert "already done" in command(*arguments)
    photo.save("in/a.png")
    assert "already done" not in command(*arguments)
    assert "already done" not in command(*arguments, "--bgr")


def test_a_label_that_the_terminal_cannot_show_is_escaped(command, tmp_path, monkeypatch):
    onnx.save(onnx_model(node("GlobalAveragePool", "x"), {"x": (1, 3, 4, 4)}), "m.onnx")
    PHOTO.save("a.png")
    (tmp_path / "labels").write_text("cat\nd\xf6g\nowl", "utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    command("run", "m.onnx", "a.png", "--labels", "labels")
    assert rb"d\xf6g" in terminal.buffer.getvalue()


def test_bench_without_a_model_reports_on_the_device(command):
    report = json.loads(command("bench", "--seconds", "0", "--json"))
    peaks, layers = report["peaks_per_second"], report["layers"]
    assert report["device"]["name"]
    assert {"memory", "fp32"} <= set(peaks)
    assert {row["dtype"] for row in layers} == {"fp32", "fp16", "int8"}
    for row in layers:
        assert row["error"] <= {"fp32": 1e-5, "fp16": 6e-3, "int8": 1e-3}[row["dtype"]]
        assert row["peak"] in peaks
        assert row["us"] == pytest.approx(sum(step["us"] for step in row["steps"]))
    first = layers[0]  # 96 to 144 channels at 56x56.
    work = {"memory": 4 * (96 + 144)}.get(first["peak"], 2 * 96 * 144) * 56 * 56
    assert first["share"] == pytest.approx(work / peaks[first["peak"]] / first["us"] * 1e6)
    assert "Without a model" in command("bench", "--tune", status=1)

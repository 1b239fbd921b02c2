import json
import sys

import numpy as np
import onnx
import pytest
import skimage.data
import torch
from PIL import Image

import vulkite
from bench import architectures, models
from tests.support import error, node, onnx_model, random
from vulkite import cli

PHOTO = Image.fromarray(skimage.data.chelsea()).resize((24, 16))


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["vulkite", *args])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed.err + printed.out if status else printed.out

    return run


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
    results = sorted((tmp_path / "out").iterdir())
    assert len(results) == 6
    for path in results:
        expected = np.asarray((grey if "grey" in path.name else PHOTO).convert("RGB")) / 255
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
        results.append(np.concatenate([*map(np.load, sorted((tmp_path / name).iterdir()))]))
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

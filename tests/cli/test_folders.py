"""Which of a folder's files `run` takes, and which it need not run again."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.cli.test_cli import PHOTO, save_identity, strict_json
from tests.support import node, onnx_model

LONG_AGO = 10**9, 10**9


def save_gain(gain):
    """The model's own file is the same for every gain."""
    model = onnx_model(node("Mul", "x w"), {"x": (2,)}, {"w": np.float32([gain, gain])})
    Path("weights").unlink(missing_ok=True)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for name in "m.onnx", "weights":
        os.utime(name, LONG_AGO)


def save_inputs(folder, a, b):
    Path(folder).mkdir()
    for name, value in ("a", a), ("b", b):
        np.save(f"{folder}/{name}.npy", np.float32([value, value]))
        os.utime(f"{folder}/{name}.npy", LONG_AGO)


def swap(a, b):
    for old, new in (a, "aside"), (b, a), ("aside", b):
        os.rename(old, new)


@pytest.fixture
def run(command):
    """Returns the names that were run, and the value now saved for each input."""

    def run(*options):
        report = strict_json(command("run", "m.onnx", "in", "-o", "out", "--json", *options))
        ran = "".join(Path(r["input"]).stem for r in report["results"] if "skipped" not in r)
        return ran, [np.load(f"out/{name}.npy.npy")[0] for name in "ab"]

    save_gain(10)
    save_inputs("in", 1, 2)
    save_inputs("other", 3, 4)
    assert run() == ("ab", [10, 20])
    return run


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        pytest.param(lambda: None, ("", [10, 20]), id="nothing"),
        pytest.param(lambda: swap("in", "other"), ("ab", [30, 40]), id="folder renamed"),
        pytest.param(lambda: shutil.copy2("other/b.npy", "in"), ("b", [10, 40]), id="cp -p"),
        pytest.param(lambda: swap("in/a.npy", "in/b.npy"), ("ab", [20, 10]), id="inputs swapped"),
        pytest.param(lambda: save_gain(5), ("ab", [5, 10]), id="side file"),
        pytest.param(
            lambda: swap("out/a.npy.npy", "out/b.npy.npy"), ("ab", [10, 20]), id="results swapped"
        ),
        pytest.param(lambda: os.truncate("out/a.npy.npy", 9), ("a", [10, 20]), id="result cut"),
        pytest.param(lambda: os.remove("out/b.npy.npy"), ("b", [10, 20]), id="result removed"),
        pytest.param(
            lambda: Path("out/.vulkite-run").write_bytes(b"\xff\0"), ("ab", [10, 20]), id="damaged"
        ),
    ],
)
def test_only_what_changed_is_run_again(run, change, expected):
    change()
    assert run() == expected
    assert run() == ("", expected[1])


def test_force_options_and_another_model_in_the_same_folder(run, command):
    assert run("--force") == ("ab", [10, 20])
    assert run("--mean", "1")[0] == "ab"
    save_identity((2,))
    command("run", "same.onnx", "in/a.npy", "-o", "out")
    assert run() == ("a", [10, 20])


def test_a_result_that_failed_is_not_done(run, command):
    Path("in/a.npy").write_text("damaged")
    for _ in range(2):
        printed = command("run", "m.onnx", "in", "-o", "out", status=1)
        assert "a.npy: It cannot be read" in printed
        assert printed.count("already done") == 1


@pytest.mark.parametrize("name", ["run", "verify"])
def test_an_index_out_of_range_spoils_only_its_own_file(command, name):
    model = onnx_model(
        node("Gather", "table x"), {"x": np.int64([0])}, {"table": np.float32([5, 6])}
    )
    onnx.save(model, "m.onnx")
    Path("in").mkdir()
    np.save("in/a.npy", np.int64([2]))
    np.save("in/b.npy", np.int64([1]))
    complaint, *rest = command(name, "m.onnx", "in", status=1).splitlines()
    assert "a.npy" in complaint and "out of range" in complaint
    assert any("b.npy" in line for line in rest)


@pytest.mark.parametrize("name", ["run", "verify"])
def test_whatever_is_skipped_is_mentioned(command, name):
    save_identity()
    Path("in/older").mkdir(parents=True)
    others = ["IMG_1.HEIC", "scan", ".b.png", *(f"{n}.txt" for n in range(12))]
    for other in others:
        Path("in", other).write_text("")
    assert "IMG_1.HEIC" in command(name, "same.onnx", "in", status=1)
    assert "convert it to JPEG" in command(name, "same.onnx", "in/IMG_1.HEIC", status=1)
    PHOTO.save("in/a.png")
    printed = command(name, "same.onnx", "in")
    assert all(each in printed for each in [*others[:4], "older", "and 2 more"])
    left_out = strict_json(command(name, "same.onnx", "in", "--json"))["left_out"]
    assert {Path(each).name for each in left_out} == {*others, "older"}


def test_damaged_files_are_reported_and_the_rest_still_run(command):
    save_gain(10)
    save_inputs("in", 1, 2)
    np.savez_compressed("in/0.npz", np.arange(99))
    packed = Path("in/0.npz").read_bytes()
    Path("in/0.npz").write_bytes(packed[:60] + b"\xff" * 30 + packed[90:])
    with zipfile.ZipFile("in/1.npz", "w") as archive:
        archive.writestr("notes.txt", "no array")
    Image.new("RGB", (4, 4)).save("in/2.png", exif=b"no EXIF data")
    os.symlink("3.npy", "in/3.npy")
    printed = command("run", "m.onnx", "in", "-o", "out", status=1)
    assert printed.count("error: in/") == 4
    assert [np.load(f"out/{name}.npy.npy")[0] for name in "ab"] == [10, 20]
    assert "not a file from --record" in command(
        "verify", "m.onnx", "--against", "in/0.npz", status=1
    )


def test_no_file_silently_takes_the_place_of_another(command):
    onnx.save(onnx_model(node("Sub", "a b"), {"a": (2,), "b": (2,)}), "m.onnx")
    save_inputs("in", 1, 2)
    np.savez("both.npz", a=np.ones(2), b=np.ones(2))
    assert "'b' is given twice" in command("run", "m.onnx", "both.npz", "in/b.npy", status=1)


def test_an_output_is_neither_a_folder_nor_a_calibration_file(command):
    save_gain(10)
    save_inputs("in", 1, 2)
    assert "is a folder" in command("compile", "m.onnx", "-o", ".", status=1)
    assert "is a folder" in command("compile", ".", status=1)
    printed = command("quantize", "m.onnx", "--calibrate", "in", "-o", "in/a.npy", status=1)
    assert "would overwrite" in printed and np.load("in/a.npy").tolist() == [1, 1]

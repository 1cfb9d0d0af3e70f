import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.recipes.samples import IDX_NAMES, bar_images, idx_bytes, write_idx
from workbench.recipes.data.images import read_idx, read_images

ARRAYS = bar_images(20, 10)


def assert_reads(path):
    train, test = read_images(path)
    for images, part in ((train, "train"), (test, "test")):
        np.testing.assert_allclose(images.x[..., 0], ARRAYS[f"x_{part}"] / 255, rtol=1e-6)
        np.testing.assert_array_equal(images.y, ARRAYS[f"y_{part}"])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read_from_their_folder_or_from_any_one_of_them(tmp_path, suffix):
    write_idx(tmp_path, ARRAYS, suffix)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"Finder's notes")
    assert_reads(tmp_path)
    assert_reads(tmp_path / f"{IDX_NAMES['y_test']}{suffix}")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name + ".gz",  # A browser unpacked it and kept the name.
        lambda name: f"{name}/{name}",
        str.upper,
    ],
)
def test_idx_files_are_found_under_their_other_names(tmp_path, rename):
    for role, name in IDX_NAMES.items():
        (tmp_path / rename(name)).parent.mkdir(exist_ok=True)
        (tmp_path / rename(name)).write_bytes(idx_bytes(ARRAYS[role]))
    assert_reads(tmp_path)


@pytest.mark.parametrize(
    "change",
    [lambda x: x, lambda x: x / 255, lambda x: x.reshape(len(x), -1), np.asfortranarray],
    ids=["bytes", "scaled", "flat", "column-major"],
)
def test_npz(tmp_path, change):
    arrays = {role: change(a) if role[0] == "x" else a for role, a in ARRAYS.items()}
    np.savez_compressed(tmp_path / "mnist.npz", **arrays)
    assert_reads(tmp_path)
    assert_reads(tmp_path / "mnist.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": ARRAYS["y_train"][:-1]}, "one label for each image"),
        ({"y_test": ARRAYS["y_test"] + 1}, "no training sample of '10'"),
        ({"y_test": ARRAYS["y_test"] - 0.5}, "label -0.5"),
        ({"y_test": ARRAYS["y_test"].astype(object)}, "not numbers"),
        ({"x_test": ARRAYS["x_test"][:, :8]}, "same size"),
        ({"x_test": ARRAYS["x_test"] * np.nan}, "0 to 255"),
        ({"x_test": ARRAYS["x_test"][:0]}, "1 or more"),
    ],
)
def test_arrays_that_are_not_labelled_images_are_refused(tmp_path, change, message):
    np.savez(tmp_path / "mnist.npz", **{**ARRAYS, **change})
    with pytest.raises(wb.DataError, match=message):
        read_images(tmp_path)


def test_labels_may_skip_numbers_and_unused_arrays_are_named(tmp_path, capsys):
    labels = {role: ARRAYS[role] + 1 for role in ("y_train", "y_test")}
    np.savez(tmp_path / "a.npz", **ARRAYS | labels, x_val=ARRAYS["x_test"], y_val=ARRAYS["y_test"])
    assert read_images(tmp_path / "a.npz")[0].y.min() == 1
    assert "other arrays in a.npz: x_val, y_val" in capsys.readouterr().out


def test_a_missing_file_is_named(tmp_path):
    (write_idx(tmp_path, ARRAYS) / IDX_NAMES["y_test"]).unlink()
    with pytest.raises(wb.DataError, match="no file for t10k-labels"):
        read_images(tmp_path)


@pytest.mark.parametrize("count", [2**21, 2**32 - 1], ids=["large", "absurd"])
def test_a_header_that_claims_too_much_takes_no_memory(tmp_path, count):
    header = struct.pack(">HBB3I", 0, 8, 3, count, 28, 28)
    (write_idx(tmp_path / "idx", ARRAYS) / IDX_NAMES["x_train"]).write_bytes(header)
    npy = io.BytesIO()
    claim = {"descr": "u1", "fortran_order": False, "shape": (count, 28, 28)}
    np.lib.format.write_array_header_1_0(npy, claim)
    with zipfile.ZipFile(tmp_path / "mnist.npz", "w") as archive:
        archive.writestr("x_train.npy", npy.getvalue())

    tracemalloc.start()
    try:
        for path in (tmp_path / "idx", tmp_path / "mnist.npz"):
            with pytest.raises(wb.DataError, match=r"cut short|over the limit"):
                read_images(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["idx.gz", "npz"]), st.floats(0, 0.999), st.integers(0, 255), st.booleans())
def test_damage_is_harmless_or_names_the_file(tmp_path_factory, kind, where, byte, truncate):
    path = tmp_path_factory.getbasetemp() / f"damaged.{kind}"
    np.savez(packed := io.BytesIO(), **ARRAYS)
    data = (
        packed.getvalue() if kind == "npz" else gzip.compress(idx_bytes(ARRAYS["x_test"]), mtime=0)
    )
    at = int(where * len(data))
    path.write_bytes(data[:at] if truncate else data[:at] + bytes([byte]) + data[at + 1 :])
    try:
        if kind == "npz":
            assert_reads(path)
        else:
            np.testing.assert_array_equal(read_idx(path), ARRAYS["x_test"])
    except wb.DataError as error:
        assert path.name in str(error)

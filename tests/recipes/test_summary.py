import doctest
import io

import numpy as np

from tests.recipes.samples import bar_images
from workbench.recipes import mnist
from workbench.recipes.data import summary
from workbench.recipes.data.summary import Summary


def test_the_example_prints_what_it_shows():
    assert tuple(doctest.testmod(summary)) == (0, 5)


def test_digits_name_a_class_that_the_test_lacks_and_a_file_that_is_not_read(tmp_path, capsys):
    arrays = bar_images()
    arrays["y_test"][arrays["y_test"] == 7] = 8
    np.savez(tmp_path / "mnist.npz", **arrays)
    np.savez(tmp_path / "more.npz", **arrays)
    mnist.load(tmp_path)
    said = " ".join(capsys.readouterr().out.split())
    for words in ("160 train, 40 test", "6 16 4 7 16 0 8 16 8", "no sample of '7'", "d: more.npz"):
        assert words in said


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    Summary("crème").show("row", 1)
    terminal.seek(0)
    assert r"from cr\xe8me." in terminal.read()

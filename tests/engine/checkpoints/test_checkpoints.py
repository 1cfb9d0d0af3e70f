"""Checkpoints against plain MLX loops."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

from workbench.engine.checkpoints import Contents, layout, load, save
from workbench.errors import CheckpointError

EXTRAS = {"step": 3, "epochs_done": 1, "patience": [float("inf"), None]}

OPTIMIZERS = {
    "scheduled": lambda: optim.AdamW(optim.cosine_decay(0.1, 6), bias_correction=True),
    "momentum": lambda: optim.SGD(0.1, momentum=0.9),
    "adafactor": optim.Adafactor,
    "multi": lambda: optim.MultiOptimizer(
        [optim.Muon(0.1), optim.Adam(0.1)], [lambda path, weight: weight.ndim == 2]
    ),
}


class Awkward(nn.Module):
    """Shared, quantised, bfloat16, float64 and private arrays, and layers with none."""

    def __init__(self):
        super().__init__()
        shared = nn.Linear(32, 32)
        self.layers = [
            nn.ReLU(),
            shared,
            nn.BatchNorm(32),
            shared,
            nn.QuantizedLinear(32, 4, 1, 32),
        ]
        self.by_name = {"scale": mx.random.normal((4,)).astype(mx.bfloat16)}
        self.constant = mx.random.normal((2,)).astype(mx.float64, stream=mx.cpu)
        self.freeze(recurse=False, keys="constant")
        self._calls = mx.array(0)

    def __call__(self, x):
        self._calls += 1
        for layer in self.layers:
            x = layer(x)
        return x * self.by_name["scale"] / self._calls


def build(seed, optimizer="scheduled"):
    mx.random.seed(seed)
    return Contents(Awkward(), OPTIMIZERS[optimizer]())


def train(contents, steps):
    x = mx.random.normal((8, 32), key=mx.random.key(0))
    gradient = nn.value_and_grad(contents.model, lambda: contents.model(x).square().mean())
    for _ in range(steps):
        contents.optimizer.update(contents.model, gradient()[1])
    return contents


def state(contents):
    arrays = tree_flatten([contents.model.state, contents.optimizer.state, contents.masters])
    return {name: (array.dtype, array.tolist()) for name, array in arrays}


def accept(extras):
    pass


@pytest.fixture
def saved(tmp_path):
    save(tmp_path / "saved", train(build(0), 3), EXTRAS)
    return tmp_path / "saved"


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_goes_on_bit_for_bit(tmp_path, optimizer, before):
    original = train(build(0, optimizer), before)
    original.masters["layers.1.bias"] = mx.ones(32)
    save(tmp_path / "a" / "b", original, EXTRAS)
    other = train(build(1, optimizer), 3 - before)
    assert load(tmp_path / "a" / "b", other, accept) == EXTRAS
    shutil.rmtree(tmp_path / "a")
    assert state(train(other, 2)) == state(train(original, 2))
    assert other.model.layers[1] is other.model.layers[3]


def test_mlx_loads_the_weights_by_itself(tmp_path):
    one, other = (nn.Sequential(nn.Linear(2, 3).freeze(), nn.BatchNorm(3)) for _ in range(2))
    save(tmp_path, Contents(one, optim.SGD(1)), EXTRAS)
    other.load_weights(str(tmp_path / "weights.safetensors"))
    assert other.layers[0].weight.tolist() == one.layers[0].weight.tolist()


def assert_refused(path, contents, message, check=accept):
    before = state(contents)
    with pytest.raises(CheckpointError, match=message):
        load(path, contents, check)
    assert state(contents) == before


@pytest.mark.parametrize("name", [layout.WEIGHTS, layout.STATE, layout.MANIFEST])
@pytest.mark.parametrize("keep", [None, 0, 9, -3])
def test_a_missing_or_truncated_file_is_named(saved, name, keep):
    if keep is None:
        (saved / name).unlink()
    else:
        (saved / name).write_bytes((saved / name).read_bytes()[:keep])
    assert_refused(saved, build(1), f"{name} is damaged")


def test_one_changed_bit_is_noticed(saved):
    content = bytearray((saved / layout.WEIGHTS).read_bytes())
    content[-5] ^= 1
    (saved / layout.WEIGHTS).write_bytes(content)
    assert_refused(saved, build(1), "checksum")


def test_a_newer_format_is_refused(saved):
    manifest = json.loads((saved / layout.MANIFEST).read_text())
    (saved / layout.MANIFEST).write_text(json.dumps({**manifest, "version": 99}))
    assert_refused(saved, build(1), "newer format 99")


def test_another_model_is_refused_by_its_parameters(saved):
    other = build(1)
    other.model.layers[2] = nn.LayerNorm(16)
    other.model.extra = mx.ones(1)
    for difference in [
        r"layers.2.weight is float32 \(32,\) in the checkpoint but float32 \(16,\) here",
        "layers.2.running_mean is only in the checkpoint",
        "extra is only in the model",
    ]:
        assert_refused(saved, other, difference)


def test_another_optimizer_or_a_failed_check_changes_nothing(saved):
    def refuse(extras):
        raise CheckpointError(f"not step {extras['step']}")

    assert_refused(saved, build(1, "multi"), r"AdamW.*MultiOptimizer\(Muon, Adam\)")
    assert_refused(saved, build(1), "not step 3", refuse)


def test_wrong_paths_name_their_cause(tmp_path):
    mx.save_safetensors(str(tmp_path / "plain"), {"a": mx.ones(1)})
    assert_refused(tmp_path / "plain.safetensors", build(1), "load_weights")
    assert_refused(tmp_path / "absent", build(1), "does not exist")
    assert_refused(tmp_path, build(1), "not a stored run or checkpoint")


def test_saving_replaces_a_checkpoint_and_nothing_else(saved):
    (saved / "notes.txt").write_text("mine")
    save(saved, build(1), {**EXTRAS, "step": 4})
    assert load(saved / layout.WEIGHTS, build(2), accept)["step"] == 4
    for taken in (saved.parent, saved / "notes.txt"):
        with pytest.raises(CheckpointError, match="left alone"):
            save(taken, build(1), EXTRAS)
    with pytest.raises(CheckpointError, match="could not be written"):
        save(saved / "notes.txt" / "inside", build(1), EXTRAS)
    assert (saved / "notes.txt").read_text() == "mine"
    assert list(saved.parent.iterdir()) == [saved]


def test_a_crash_between_the_two_renames_of_a_save_loses_nothing(saved):
    saved.rename(layout.set_aside(saved))
    assert load(saved, build(1), accept) == EXTRAS

import dataclasses
import enum
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import X, Y, after_step, fit, network, trainer_for
from workbench.engine.training.provenance import provenance


@dataclasses.dataclass
class Config:
    width: int = 4
    shape: tuple = (1, 2)
    activation: object = nn.relu
    inner: dict = dataclasses.field(default_factory=lambda: {3: np.float32(0.5), "p": Path("a")})
    size: object = enum.Enum("Size", "SMALL").SMALL


def test_a_config_is_copied_and_stored_with_what_was_not_asked_for(tmp_path):
    config = Config()
    schedule = optim.join_schedules(
        [optim.linear_schedule(0, 0.02, 4), optim.cosine_decay(0.02, 20)], [4]
    )
    optimizer = optim.AdamW(schedule, betas=(0.8, 0.9), weight_decay=0.1)
    model = network()
    model.layers[0].freeze()
    options = {"config": config, "runs_dir": tmp_path, "accumulate": 2, "compile": False}
    trainer = trainer_for(model, optimizer, **options)
    config.inner["later"] = True

    def stop(step):
        raise wb.StopTraining

    run = fit(trainer, steps=10, callbacks=[after_step(stop)])
    run.settings["config"].clear()
    assert wb.load_run(run.path).settings == run.settings
    expected = {
        "config": {"width": 4, "shape": [1, 2], "activation": "relu", "size": "SMALL"}
        | {"inner": {"3": 0.5, "p": "a"}},
        "optimizer_settings": {"betas": [0.8, 0.9], "eps": 1e-8, "weight_decay": 0.1}
        | {"bias_correction": False},
        "schedule": "join_schedules(boundaries=[4], schedules=[linear_schedule(end=0.02, init=0, "
        "steps=4), cosine_decay(decay_steps=20, end=0.0, init=0.02)])",
        "peak_learning_rate": 0.02,
        "parameters": 35,
        "trainable_parameters": 15,
        "effective_batch_size": 16,
    }
    assert {name: run.settings[name] for name in expected} == expected
    with wb.watch(model, config={"a": 1}, runs_dir=None) as session:
        session.log(loss=1)
    assert session.run.settings["config"] == {"a": 1}


def test_a_schedule_of_plain_python_is_not_disturbed_and_its_end_is_noted():
    calls = []

    def schedule(step):
        calls.append(step.item())
        return mx.array(0.03 if step.item() == 1 else 0.01)

    def take_over(step):
        if step == 4:
            trainer.optimizer.learning_rate = 0.5

    trainer = trainer_for(network(), optim.SGD(schedule), compile=False)
    settings = fit(trainer, steps=5, callbacks=[after_step(take_over)]).settings
    assert calls == [0, 0, 1, 2, 3]
    assert settings["peak_learning_rate"] == 0.03
    assert [(c["step"], c["name"], c["after"]) for c in settings["changes"]] == [
        (5, "schedule", None)
    ]


def test_a_comparison_shows_the_end_of_a_later_groups_schedule():
    def train(last):
        def take_over(step):
            if step == last:
                groups[1].learning_rate = 0.5

        groups = [optim.SGD(optim.cosine_decay(0.01, 9)) for _ in range(2)]
        optimizer = optim.MultiOptimizer(groups, [lambda path, weight: weight.ndim == 1])
        trainer = trainer_for(network(), optimizer, compile=False)
        return fit(trainer, callbacks=[after_step(take_over)])

    columns = wb.compare([train(1), train(None)]).columns
    assert "from step 2" in columns["optimizer_settings.group_2.schedule changes"][0]


def test_a_comparison_shows_what_a_callback_sets_or_freezes():
    def train(last):
        def change(step):
            if step == last:
                trainer.optimizer.weight_decay = 0.5
                trainer.model.layers[0].freeze()

        trainer = trainer_for(network(), optim.AdamW(0.01, weight_decay=0.1), compile=False)
        return fit(trainer, callbacks=[after_step(change)])

    columns = wb.compare([train(2), train(None)]).columns
    assert columns["optimizer_settings.weight_decay changes"] == ["0.1; 0.5 from step 3", None]
    assert columns["trainable_parameters changes"] == ["35; 15 from step 3", None]


def test_a_resume_notes_only_what_it_changes(tmp_path):
    def train(decay, **options):
        optimizer = optim.AdamW(0.01, weight_decay=decay)
        trainer = trainer_for(network(), optimizer, runs_dir=tmp_path, compile=False)
        return fit(trainer, [(X, Y)], None, **options)

    run = train(0.1, epochs=2, resume=train(0.1))
    assert "changes" not in run.settings
    (change,) = train(0.2, epochs=3, resume=run).settings["changes"]
    assert (change["step"], change["before"]["weight_decay"]) == (3, 0.1)


def test_the_script_and_its_commit_are_found(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    script = tmp_path / "train.py"
    script.write_text("1")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    unknown = {"script": str(script), "git_commit": None, "git_dirty": None}
    assert provenance() == unknown
    git("init", "-q")
    assert provenance() == unknown
    git("add", "."), git("commit", "-qm", "First")
    commit = git("rev-parse", "HEAD").strip()
    assert provenance() == unknown | {"git_commit": commit, "git_dirty": False}
    script.write_text("22")
    assert provenance()["git_dirty"]


def test_layers_and_schedules_in_a_config_can_be_told_apart():
    config = {"a": nn.Dropout(0.25), "s": optim.step_decay(1, 0.5, 9), "n": np.longdouble(2)}
    assert fit(trainer_for(network(), config=config, compile=False)).settings["config"] == {
        "a": "Dropout(p=0.25)",
        "s": "step_decay(decay_rate=0.5, init=1, step_size=9)",
        "n": 2,
    }


def test_a_bad_config_is_refused():
    cycle = {}
    cycle["self"] = cycle
    for config, message in (
        (Config, "instance"),
        ({"x": np.zeros(10**7)}, "config.x"),
        (cycle, "32"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            trainer_for(network(), config=config)

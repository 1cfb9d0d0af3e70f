"""The Freeze toggle, against a plain loop that calls `freeze` and `unfreeze` at the same steps."""

import asyncio

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import workbench as wb
from tests.engine import plain
from tests.engine.plain import (
    X,
    Y,
    after_step,
    arrays,
    assert_same,
    fit,
    network,
    plainly_trained,
    stateful,
    trainer_for,
)
from workbench.commands import carry_out
from workbench.engine.checkpoints.layout import checkpoints_in
from workbench.engine.training.front import log_of
from workbench.records.run import record_of


def toggle(trainer, layer, frozen=True):
    carry_out({"action": "freeze", "layer": layer, "frozen": frozen}, trainer.run, trainer)


def clicks(trainer, script):
    """Callbacks that send each command after its step."""
    return [after_step(lambda step: step in script and toggle(trainer, *script[step]))]


def trainable(model):
    return set(arrays(model.trainable_parameters()))


def marks(run):
    return [(change.step, change.summary) for change in record_of(run).freezes]


def shown(trainer):
    return {row.layer: row.trainable for row in log_of(trainer).placed.plan().layers}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base.freeze(), nn.Linear(4, 4, bias=False)
        self.gains = [mx.ones(4), mx.ones(4)]

    def __call__(self, x):
        return self.base(x) * self.gains[0] + self.adapter(x) * self.gains[1]


def adapted():
    mx.random.seed(2)
    return network(Adapted(nn.Linear(4, 4)))


def decaying():
    """It would move a weight whose gradient was only set to zero."""
    return optim.SGD(0.05, momentum=0.5, weight_decay=0.1)


@pytest.mark.parametrize("options", [{"ema": 0.9}, {"compile": False}], ids=str)
def test_the_weights_are_those_of_a_plain_loop(options):
    expected, trainer = stateful(), trainer_for(stateful(), decaying(), **options)
    first, _, _, last = expected.layers
    script = {3: first.freeze, 5: first.unfreeze, 7: last.freeze}
    plainly_trained(expected, optimizer=decaying(), epochs=3, before=lambda n: script.get(n, int)())
    commands = {2: ("layers.0",), 4: ("layers.0", False), 6: ("layers.3",)}
    run = fit(trainer, epochs=3, callbacks=clicks(trainer, commands))
    assert_same(trainer.model, expected)
    assert marks(run) == [(3, "freeze layers.0"), (5, "unfreeze layers.0"), (7, "freeze layers.3")]


def test_a_click_works_while_running_and_while_paused():
    trainer = trainer_for(network())

    async def train():
        run = trainer.start(X, Y, batch_size=8, shuffle=False, verbose=False, steps=10**7)
        while not run.step:
            await asyncio.sleep(0)
        toggle(trainer, "layers.0")
        first = run.step + 1
        assert shown(trainer)["layers.0"] == 0
        while run.step < first:
            await asyncio.sleep(0)
        run.pause()
        toggle(trainer, "layers.0", False)
        toggle(trainer, "layers.0")
        assert marks(run) == [(first, "freeze layers.0")]
        run.stop()
        return first, run.step

    first, last = asyncio.run(train())
    expected, seen = network(), {}

    def before(step):
        if step == first:
            expected.layers[0].freeze()
        if step == last + 1:
            seen.update(arrays(expected))

    plainly_trained(expected, epochs=last // 3 + 1, before=before)
    assert_same(trainer.model, seen)


def test_freezing_in_a_callback_marks_the_run_and_the_tree():
    trainer = trainer_for(network(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))))
    freeze = after_step(lambda step: step == 1 and trainer.model.layers[1].freeze())
    run = fit(trainer, callbacks=[freeze])
    assert marks(run) == [(2, "freeze 3 layers in layers.1.layers")]
    assert [row.trainable for row in record_of(run).plan.layers if row.layer == "layers.1"] == [0]
    assert marks(fit(trainer)) == []


def test_statistics_and_quantised_weights_stay_frozen():
    block = nn.Sequential(
        nn.Linear(4, 32), nn.BatchNorm(32), nn.QuantizedLinear(32, 4, group_size=32)
    )
    wanted = trainable(model := network(block))
    block.freeze()
    trainer = trainer_for(model)
    toggle(trainer, "layers.1", False)
    assert trainable(model) == wanted
    with pytest.raises(wb.WorkbenchError, match="no weight that can be trained"):
        toggle(trainer, "layers.1.layers.2", False)


def test_unfreezing_gives_back_what_was_trainable():
    trainer = trainer_for(model := adapted())
    wanted = trainable(model)
    model.layers[1].freeze()
    toggle(trainer, "layers.1", False)
    assert trainable(model) == wanted

    toggle(trainer, "layers.1.adapter")
    toggle(trainer, "layers.1")
    assert shown(trainer)["layers.1"] == 0
    toggle(trainer, "layers.1", False)
    assert trainable(model) == wanted - {"layers.1.adapter.weight"}


def test_a_stale_click_does_nothing():
    trainer = trainer_for(model := adapted())
    wanted = trainable(model)
    for frozen in (True, True, False, False):
        toggle(trainer, "layers.1", frozen)
    assert trainable(model) == wanted
    model.layers.pop()
    with pytest.raises(wb.WorkbenchError, match="no longer has a layer"):
        toggle(trainer, "layers.2")


def test_a_shared_layer_is_frozen_under_every_path():
    shared = nn.Linear(4, 4)
    trainer = trainer_for(network(shared, nn.Sequential(shared)))
    before = arrays(shared)
    toggle(trainer, "layers.2")
    fit(trainer)
    assert_same(shared, before, 0)
    toggle(trainer, "layers.1", False)
    assert shown(trainer)["layers.2"] == 20


@pytest.mark.parametrize("phases", [False, True])
def test_the_last_trainable_layer_is_refused_and_the_run_goes_on(phases):
    optimizers = {path: optim.Adam(0.1) for path in ("layers.0", "layers.2")}
    trainer = trainer_for(network(nn.Linear(4, 4)), optimizers if phases else None)
    if not phases:
        toggle(trainer, "layers.1")

    def click(step):
        toggle(trainer, "layers.0")
        with pytest.raises(wb.WorkbenchError, match="nothing to train"):
            toggle(trainer, "layers.2")
        seen.append(arrays(trainer.model.layers[0]))

    seen = []
    run = fit(trainer, callbacks=[after_step(click)])
    assert (run.status, marks(run)) == ("finished", [(2, "freeze layers.0")])
    assert_same(seen[0], seen[-1], 0)


def test_a_layer_whose_state_would_not_fit_stays_frozen():
    large = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 4)).freeze()
    trainer = trainer_for(network(large), optim.Adam(0.1), memory_limit="2MB")

    def click(step):
        with pytest.raises(wb.WorkbenchError, match=r"Cannot unfreeze"):
            toggle(trainer, "layers.1", False)

    run = fit(trainer, callbacks=[after_step(click)])
    assert (run.status, marks(run), trainable(large)) == ("finished", [], set())


@pytest.mark.parametrize(("stop", "dtype"), [(3, mx.float16), (4, mx.float32)], ids=str)
def test_a_new_trainer_resumes_the_freezing(tmp_path, stop, dtype):
    def train(**options):
        model = adapted()
        model.set_dtype(dtype)
        trainer = trainer_for(model, optim.Adam(0.05), runs_dir=tmp_path, ema=0.9)
        script = {3: ("layers.1",), 6: ("layers.1", False)}
        return trainer, fit(trainer, callbacks=clicks(trainer, script), **options)

    whole, _ = train(steps=9)
    trainer, run = train(steps=9, resume=train(steps=stop)[1].path)
    assert_same(trainer.model, whole.model, 0)
    assert_same(trainer.averaged, whole.averaged, 0)
    assert trainable(trainer.model) == trainable(adapted())
    names = "layers.1 and layers.1.adapter"
    assert marks(wb.load_run(run.path)) == [(4, f"freeze {names}"), (7, f"unfreeze {names}")]


def test_clicks_between_runs_outlast_a_resume(tmp_path):
    trainer = trainer_for(network(), runs_dir=tmp_path)
    path = fit(trainer, steps=2, callbacks=clicks(trainer, {1: ("layers.0",)})).path
    toggle(trainer, "layers.0", False)
    fit(trainer, steps=3, resume=path)
    toggle(trainer, "layers.1")
    fit(trainer, steps=4, resume=path)

    other = trainer_for(network(), runs_dir=tmp_path)
    run = fit(other, steps=5, resume=path)
    assert_same(other.model.layers[1], trainer.model.layers[1], 0)
    assert marks(run) == [(2, "freeze layers.0"), (3, "unfreeze layers.0"), (4, "freeze layers.1")]


def test_a_resume_from_an_earlier_step_drops_the_later_marks(tmp_path):
    trainer = trainer_for(network(), runs_dir=tmp_path)
    script = {1: ("layers.0",), 4: ("layers.0", False)}
    run = fit(trainer, steps=5, callbacks=clicks(trainer, script))
    earlier = checkpoints_in(run.path)[1]
    again = fit(other := trainer_for(network(), runs_dir=tmp_path), steps=6, resume=earlier)
    assert marks(again) == [(2, "freeze layers.0")]
    assert "layers.0.weight" not in trainable(other.model)


def test_the_last_layer_can_be_frozen_under_several_optimizers():
    def groups():
        parts = [optim.Adagrad(0.05), optim.SGD(0.05, momentum=0.5)]
        return optim.MultiOptimizer(parts, [lambda path, weight: weight.ndim == 2])

    trainer, plain = trainer_for(network(), groups(), compile=False), network()
    fit(trainer, callbacks=clicks(trainer, {1: ["layers.1"], 2: ["layers.1", False]}))
    changes = {2: plain.layers[1].freeze, 3: plain.layers[1].unfreeze}
    plainly_trained(plain, optimizer=groups(), before=lambda step: changes.get(step, int)())
    assert_same(trainer.model, plain)


def test_a_layer_that_is_frozen_for_a_resumed_run_keeps_its_trained_weights(tmp_path):
    def trainer(frozen):
        model = plain.network()
        model.layers[0].freeze() if frozen else None
        return plain.trainer_for(model, runs_dir=tmp_path)

    run = plain.fit(trainer(frozen=False))
    plain.fit(second := trainer(frozen=True), epochs=2, resume=run.path)
    (third := trainer(frozen=True)).load(run.path)
    assert third.model.layers[0].weight.tolist() == second.model.layers[0].weight.tolist()

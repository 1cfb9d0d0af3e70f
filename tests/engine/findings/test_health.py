"""Each planted fault is put down to its layer, and to no other."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import workbench as wb
from benchmarks.planted import (
    HIDDEN,
    Case,
    alarms,
    cases,
    layer_at,
    scale_output,
    scale_weights,
    set_bias,
)
from tests.engine.plain import after_step, fit, network, trainer_for
from workbench.records.run import record_of

CASES = {str(case): case for case in cases()}
QUICK = {"compile": False, "stats_every": 1}
MIDDLE = HIDDEN["mlp"][1]
EXPLODING = Case("", "mlp", "exploding", MIDDLE, scale_weights(300))
DEAD = Case("", "mlp", "dead-relu", HIDDEN["mlp"][2], set_bias(-100))


def marks(run):
    return {reading.step: reading.faults for reading in record_of(run).layer_stats.readings}


def layer_of(run, code):
    (finding,) = (finding for finding in run.findings if finding.code == code)
    return finding.layer


def set_rate(rate):
    return lambda trainer: setattr(trainer.optimizer, "learning_rate", rate)


@pytest.mark.parametrize(
    "name",
    [
        "weights x100 in batchnorm at convs.0, adam",
        "weights x1000 in functional at convs.2, sgd",
        "weights x300 in blocks at head, sgd",
        "weights x30 in encoder at body.layers.1.linear1, adam",
        "output x300 in cnn at layers.2, adam",
        "all weights x20 in cnn at layers.0, adam",
        "weights x0.001 in cnn at layers.4, adam",
        "all weights x0.1 in functional at convs.0, sgd",
        "tiny embedding in blocks at tokens, sgd",
        "bias -100 in functional at convs.0, sgd",
        "bias -5 in batchnorm at norms.1, adam",
        "bias -20 in blocks at body.layers.2.up, sgd",
        "sigmoid x100 in cnn at layers.2, adam",
        "tanh, bias 10 in blocks at body.layers.1.up, sgd",
        "own rate large in functional at convs.1, sgd",
        "own rate large in blocks at body.layers.1.up, sgd",
        "own rate 1e-8 in functional at convs.1, sgd",
        "own rate 1e-8 in blocks at body.layers.1.up, sgd",
        "pixels to 255 in batchnorm at convs.0, adam",
        "one huge column in mlp at layers.0, adam",
        "float16 in functional at convs.1, sgd",
        "float16 in blocks at body.layers.1.up, sgd",
    ],
)
def test_a_fault_is_put_down_to_its_layer(name):
    case = replace(CASES[name], steps=3)
    run = case.run(**QUICK)
    assert alarms(run) == [(case.code, case.layer)]
    assert {case.layer: case.code} in marks(run).values()


@pytest.mark.parametrize("case", [EXPLODING, DEAD], ids=lambda case: case.code)
@pytest.mark.parametrize("every", [None, 5])
def test_a_compiled_run(case, every):
    run = replace(case, optimizer="adam", steps=10).run(stats_every=every)
    assert alarms(run) == [(case.code, case.layer)]


@pytest.mark.parametrize(("code", "rate"), [("large-updates", 1.0), ("small-updates", 1e-8)])
@pytest.mark.parametrize("after", [0, 3])
def test_a_wrong_rate_is_marked_until_it_is_changed(code, rate, after):
    case = Case("", "mlp", steps=after + 7)
    run = case.fit(case.trainer(**QUICK), {after: set_rate(rate), after + 4: set_rate(1e-3)})
    assert alarms(run) == [(code, "layers.0")]
    assert marks(run)[after + 4] == {"layers.0": code}
    assert not any(faults for step, faults in marks(run).items() if step > after + 4)


def test_freezing_the_layer_clears_its_mark():
    case = replace(CASES["own rate large in batchnorm at convs.1, adam"], steps=5)
    freeze = {3: lambda trainer: layer_at(trainer.model, case.layer).freeze()}
    run = case.fit(case.trainer(**QUICK), freeze)
    assert [*marks(run).values()] == [{case.layer: case.code}] * 3 + [{}] * 2


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_remedy_says_if_the_layer_is_frozen(is_frozen):
    trainer = DEAD.trainer(**QUICK)
    if is_frozen:
        layer_at(trainer.model, DEAD.layer).freeze()
    (finding,) = replace(DEAD, steps=2).fit(trainer, {0: DEAD.plant}).findings
    assert ("until you unfreeze it" in finding.message) == is_frozen


def test_after_a_cure_the_next_fault_is_found():
    cure = replace(EXPLODING, change=scale_weights(1 / 300))
    events = {0: EXPLODING.plant, 2: cure.plant, 4: DEAD.plant}
    run = replace(DEAD, steps=6).fit(DEAD.trainer(**QUICK), events)
    assert [[*faults.values()] for faults in marks(run).values()] == [
        *(["exploding"], ["exploding"], [], [], [], ["dead-relu"])
    ]


def test_a_fault_behind_another_is_reported_once_that_is_cured():
    cure = replace(EXPLODING, change=scale_weights(1 / 300))
    DEAD.plant(trainer := DEAD.trainer(**QUICK))
    layer_at(trainer.model, DEAD.layer).bias *= 100
    run = replace(DEAD, steps=4).fit(trainer, {0: EXPLODING.plant, 3: cure.plant})
    assert [(f.code, f.step) for f in run.findings[:2]] == [("exploding", 1), ("dead-relu", 4)]


@pytest.mark.parametrize(
    "case",
    [EXPLODING, DEAD, replace(EXPLODING, code="vanishing", change=scale_weights(1e-4))],
    ids=lambda case: case.code,
)
def test_a_fault_that_comes_later_or_in_a_second_run(case):
    assert alarms(replace(case, after=2, steps=2).run(**QUICK)) == [(case.code, case.layer)]
    case, trainer = replace(case, steps=2), case.trainer(**QUICK)
    assert not alarms(case.fit(trainer, {}))
    assert alarms(case.fit(trainer, {0: case.plant})) == [(case.code, case.layer)]


def test_a_resumed_run_keeps_its_mark(tmp_path):
    first = replace(EXPLODING, steps=2).run(**QUICK, runs_dir=tmp_path)
    trainer = EXPLODING.trainer(**QUICK, runs_dir=tmp_path)
    run = trainer.fit(*EXPLODING.data(), steps=4, batch_size=16, resume=first.path, verbose=False)
    assert alarms(run) == [("exploding", MIDDLE)]
    assert marks(run)[4] == {MIDDLE: "exploding"}


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize("change", [scale_weights(300), scale_weights(1e25)])
def test_a_loss_that_overflows_is_traced_back(change, after):
    case = replace(EXPLODING, change=change, after=after, loss="mse", optimizer="sgd")
    run = case.run(**QUICK)
    assert layer_of(run, "non-finite") == MIDDLE
    assert {layer for _, layer in alarms(run)} <= {MIDDLE}


def test_a_layer_that_multiplies_its_output_is_blamed_and_not_the_loss():
    case = replace(EXPLODING, change=scale_output(300), loss="mse", optimizer="sgd")
    assert layer_of(case.run(compile=False), "non-finite") == MIDDLE


def test_a_loss_that_diverges_is_traced_back():
    run = replace(EXPLODING, after=6, steps=9, loss="mse").run(**QUICK)
    assert layer_of(run, "diverging") == MIDDLE


@pytest.mark.parametrize("op", [lambda x: mx.log(x - 50), lambda x: (x - x) / (x - x)])
def test_an_op_outside_its_domain_keeps_the_blame(op):
    model = network(nn.LayerNorm(4), lambda x: op(x) if len(x) == 4 else x)
    trainer = trainer_for(model, **QUICK)
    harmless = after_step(lambda step: step == 2 and scale_weights(8)(model.layers[0]))
    with pytest.raises(wb.NonFiniteError):
        fit(trainer, callbacks=[harmless])
    assert [(f.code, f.layer) for f in trainer.run.findings] == [("non-finite", "layers.2")]


@pytest.mark.parametrize(
    ("case", "is_compiled"),
    [
        (EXPLODING, False),
        (DEAD, False),
        (Case("", "mlp", "large-updates", "layers.0", rate=1), True),
    ],
)
def test_a_watched_loop(case, is_compiled):
    case.plant(trainer := case.trainer())
    model, optimizer = trainer.model, optim.SGD(1e3 if case.rate else 1e-3)
    x, y = (mx.array(part[:32]) for part in case.data())

    def step():
        loss, gradients = nn.value_and_grad(
            model, lambda: nn.losses.cross_entropy(model(x), y).mean()
        )()
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state]
    step = mx.compile(step, inputs=state, outputs=state) if is_compiled else step
    with wb.watch(model, runs_dir=None, verbose=False, stats_every=1) as session:
        for _ in range(2):
            session.log(loss=step())
    assert alarms(session.run) == [(case.code, case.layer)]

"""Each planted fault is put down to its layer, and to no other."""

from contextlib import suppress
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import workbench as wb
from benchmarks import healthy
from benchmarks.planted import (
    ACTIVATIONS,
    HIDDEN,
    Case,
    alarms,
    build,
    cases,
    data_for,
    layer_at,
    mlp,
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
        "all weights x0.01 in functional at convs.0, sgd",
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
        "pixels to 255 in cnn at layers.0, adam",
        "bytes in mlp at layers.0, sgd",
        "weights x300 in cnn at layers.7, adam",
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


@pytest.mark.parametrize("size", [1, 9, 90])
@pytest.mark.parametrize("layer", HIDDEN["cnn"][::2])
def test_large_targets_do_not_excuse_a_hidden_factor(size, layer):
    case = Case("", "cnn", "exploding", layer, scale_output(300), loss="mse", optimizer="sgd")
    case.plant(trainer := case.trainer(compile=False))
    x, y = case.data()
    with suppress(wb.NonFiniteError):
        trainer.fit(x, size * y, steps=8, batch_size=16, verbose=False)
    assert alarms(trainer.run) == [("exploding", layer)]
    assert {f.layer for f in trainer.run.findings if f.code != "no-gradient"} == {layer}


def test_of_several_large_matrices_the_first_is_named():
    mx.random.seed(0)
    model = healthy.initialised(mlp(8, 16, 400, 16, 4), 1)
    assert alarms(healthy.train(model, steps=2, **QUICK)) == [("exploding", "layers.0")]


def test_a_transformer_whose_matrices_are_all_huge():
    model = build("blocks")
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            scale_weights(100)(layer)
    run = healthy.train(model, data_for("blocks"), steps=2, **QUICK)
    assert alarms(run) == [("exploding", "body.layers.0.qkv")]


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


def watched(case, optimizer, is_compiled, steps_per_log=1):
    case.plant(trainer := case.trainer())
    model = trainer.model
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
            session.log(loss=[step().item() for _ in range(steps_per_log)][-1])
    return session.run


@pytest.mark.parametrize(
    ("case", "rate"),
    [(EXPLODING, 1e-3), (DEAD, 1e-3), (Case("", "mlp", "large-updates", "layers.0"), 1e4)],
)
def test_a_watched_loop(case, rate):
    assert alarms(watched(case, optim.SGD(rate), is_compiled=False)) == [(case.code, case.layer)]


def test_the_change_over_many_unseen_steps_is_not_taken_for_one_update():
    small = Case("", "mlp", layer="layers.0", change=scale_weights(0.25))
    run = watched(small, optim.Lion(0.01), is_compiled=True, steps_per_log=300)
    assert max(row.update_ratio for row in run.layer_stats if row.weight_norm > 0) > 10
    assert not alarms(run)


class Positioned(nn.Module):
    """It has weights of its own beside its layers', and turns its values before the ReLU."""

    def __init__(self, factor=1):
        super().__init__()
        self.first, self.positions = nn.Linear(6, 48), mx.random.normal((1, 6, 48))
        self.rest, self.factor = mlp(288, 16, 4), factor

    def __call__(self, images):
        x = self.first(images[..., 0]) + self.positions
        return self.rest(nn.relu(x.swapaxes(1, 2)).flatten(1) * self.factor)


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize(
    ("pixels", "bias", "factor", "alarm"),
    [
        (255, 0, 1, ("unscaled-input", "first")),
        (1, -20, 1, ("dead-relu", "first")),
        (1, 0, 300, ("exploding", "")),
    ],
)
def test_a_parent_is_blamed_only_for_its_own_code(pixels, bias, factor, alarm, every):
    set_bias(bias)((model := Positioned(factor)).first)
    x, y = data_for("cnn")
    run = healthy.train(model, (pixels * x, y), steps=6, compile=False, stats_every=every)
    assert alarms(run) == [alarm]


@pytest.mark.parametrize(
    ("model", "change", "steps"),
    [(lambda: build("mlp"), 0.1, 16), (lambda: mlp(8, *[16] * 8, 4), 1, 101)],
)
def test_a_faint_start_is_a_fault_once_it_has_failed_to_heal(model, change, steps):
    mx.random.seed(0)
    scale_weights(change)(model := model())
    run = healthy.train(model, optimizer=optim.SGD(0.01), steps=steps, compile=False)
    assert [(f.code, f.layer, f.step) for f in run.findings] == [("vanishing", "layers.0", steps)]


def test_a_schedule_that_never_leaves_tiny_rates_stays_marked():
    rate = optim.join_schedules(
        [optim.linear_schedule(0, 1e-8, 2), optim.cosine_decay(1e-8, 9)], [2]
    )
    run = healthy.train(build("mlp"), optimizer=optim.Adam(rate), steps=10, **QUICK)
    assert marks(run)[10] == {"layers.0": "small-updates"}


@pytest.mark.parametrize(("activation", "code"), [("tanh", "saturated"), ("relu", "exploding")])
def test_a_mark_stays_on_its_layer_while_a_large_start_stands(activation, code):
    mx.random.seed(0)
    model = healthy.initialised(mlp(8, 64, 64, 64, 4, activation=ACTIVATIONS[activation]), 1)
    run = healthy.train(model, optimizer=optim.SGD(1e-5), steps=8, **QUICK)
    assert [(f.code, f.step) for f in run.findings] == [(code, 1)]
    assert [*marks(run).values()] == [{run.findings[0].layer: code}] * 8


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_expert_that_gets_no_rows(activation):
    expert = mlp(4, 8, 4, activation=ACTIVATIONS[activation])
    model = network(lambda x: mx.concatenate([x, expert(x[:0]).reshape(0, x.shape[1])]))
    model.expert = expert
    assert fit(trainer_for(model, **QUICK)).status == "finished"

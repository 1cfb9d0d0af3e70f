"""What MLX lets pass without a word, and healthy models that only look like it."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import LABELS, X, Y, fit, line_of, mse, network, trainer_for

both_ways = pytest.mark.parametrize("compile", [True, False])


class Table(nn.Module):
    def __init__(self, look_up, rows=10):
        super().__init__()
        mx.random.seed(0)
        self.embedding, self.look_up = nn.Embedding(rows, 3), look_up

    def __call__(self, ids):
        return self.look_up(self.embedding, ids)


def _filled(ids):
    copy = mx.zeros(ids.shape, mx.int32)
    copy[:] = ids
    return copy


LOOK_UPS = {
    "embedding": lambda table, ids: table(ids),
    "take": lambda table, ids: mx.take(table.weight, ids, 0),
    "method": lambda table, ids: table.weight.T[:, ids].T,
    "along an axis": lambda table, ids: mx.take_along_axis(table.weight, ids[:, None], axis=0),
    "computed": lambda table, ids: table((ids + 1) - 1),
    "through floats": lambda table, ids: table((ids * 1.0).astype(mx.int32)),
    "in place": lambda table, ids: table(_filled(ids)),
    "scatter": lambda table, ids: table.weight.at[ids].add(1.0)[: len(ids)],
}


@both_ways
@pytest.mark.parametrize("as_arrays", [True, False])
@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_an_index_out_of_range_is_an_error_before_it_is_used(look_up, as_arrays, compile):
    ids = np.arange(20) % 10
    ids[17] = 1_000_000
    batches = [(ids[n : n + 2], Y[n : n + 2]) for n in range(0, 20, 2)]
    data = (ids, Y) if as_arrays else (batches, None)
    trainer = trainer_for(Table(LOOK_UPS[look_up]), compile=compile)
    with pytest.raises(IndexError, match=r"index 1000000 .* 10 rows") as caught:
        fit(trainer, *data, batch_size=2)
    assert isinstance(caught.value, wb.DataError)
    is_known_at_once = as_arrays and look_up in ("embedding", "take", "method", "scatter")
    assert trainer.run.step == (0 if is_known_at_once else 8)
    assert f"Raised at step {trainer.run.step + 1}." in caught.value.__notes__


@pytest.mark.parametrize("dtype", [mx.bool_, mx.uint8])
def test_ids_that_a_cast_brings_into_range_are_no_error(dtype):
    model = Table(lambda table, ids: table(ids.astype(dtype).astype(mx.int32)))
    assert fit(trainer_for(model), 256 + np.arange(20) % 10, Y).status == "finished"


def test_the_other_entry_points_check_indices_too(gpu):
    trainer, ids = trainer_for(Table(LOOK_UPS["embedding"]), gpu=gpu), np.arange(20)
    calls = [trainer.evaluate, trainer.plan, lambda x, y: trainer.predict(x)]
    calls += [lambda x, y, tool=tool: tool(trainer, x, y) for tool in (wb.check, wb.profile)]
    for call in calls:
        with pytest.raises(wb.DataError, match="index 19 is out of range"):
            call(ids, Y)


def test_negative_indices_in_range_count_from_the_end():
    run = fit(trainer_for(Table(LOOK_UPS["embedding"])), np.arange(20) - 10, Y)
    assert run.status == "finished" and not run.findings


@both_ways
@pytest.mark.parametrize("label", [3, -1, -100])
@pytest.mark.parametrize(
    "options",
    [
        {"loss": lambda logits, y: nn.losses.cross_entropy(logits, y)},
        {"objective": lambda model, x, y: nn.losses.cross_entropy(model(x), y, reduction="mean")},
        {"objective": lambda model, x, y: nn.losses.nll_loss(nn.log_softmax(model(x)), y).mean()},
    ],
)
def test_a_label_out_of_range_is_an_error_however_the_loss_is_called(options, label, compile):
    labels = np.where(np.arange(20) == 19, label, LABELS)
    with pytest.raises(wb.DataError, match=f"label {label} "):
        fit(trainer_for(network(), compile=compile, **options), X, labels)


@pytest.mark.parametrize(
    "mask",
    [
        lambda losses, kept: losses * kept,
        lambda losses, kept: losses[:0].sum(keepdims=True),
        lambda losses, kept: losses[:, None].sum(1) * kept,
        lambda losses, kept: mx.inner(losses, kept.astype(mx.float32)),
    ],
)
def test_a_label_of_minus_one_that_is_masked_out_is_no_error(mask):
    def objective(model, x, y):
        return mask(nn.losses.cross_entropy(model(x), y), y >= 0).mean()

    run = fit(trainer_for(network(), objective=objective), X, LABELS - 1)
    assert run.status == "finished"


def codes(run):
    return [(finding.code, finding.layer) for finding in run.findings]


@both_ways
def test_a_cholesky_factor_of_a_matrix_that_is_not_positive_definite(compile, gpu):
    def layer(x, sign):
        return x @ mx.linalg.cholesky(mx.diag(mx.array([1.0, 1.0, 1.0, sign])) + 0 * x.mean())

    for sign, expected in ((1.0, []), (-1.0, [("not-positive-definite", "layers.1")])):
        run = fit(trainer_for(network(lambda x, s=sign: layer(x, s)), compile=compile, gpu=gpu))
        assert codes(run) == expected
    assert f"linalg.cholesky in layer 'layers.1' ({line_of(layer, 1)})" in run.findings[0].message


def test_a_singular_matrix_is_an_error_with_its_line_however_often_it_is_met():
    def layer(x):
        x = x @ mx.linalg.inv(mx.zeros((4, 4)) * x.mean())
        for _ in range(lengths.integers(30)):
            x = mx.sort(x)
        return x

    # Left to itself, MLX hangs after a hundred or two such failures, in graphs of varied length.
    lengths, trainer = np.random.default_rng(0), trainer_for(network(layer), device="cpu")
    for _ in range(220):
        with pytest.raises(wb.WorkbenchError, match=f"linalg.inv .*{line_of(layer, 1)}"):
            fit(trainer)


class Spectral(nn.Module):
    def __init__(self, diagonal, use):
        super().__init__()
        self.matrix, self.use = mx.diag(mx.array(diagonal)), use

    def __call__(self, x):
        return self.use(x, self.matrix + self.matrix.T)


@both_ways
@pytest.mark.parametrize(
    ("diagonal", "use", "is_tied"),
    [
        ([1.0, 1, 2, 3], lambda x, a: x @ mx.linalg.eigh(a)[1], True),
        ([1.0, 1, 2, 3], lambda x, a: x @ mx.linalg.svd(a)[0], True),
        ([1.0, 1, 2, 3], lambda x, a: x * mx.linalg.eigh(a)[0].sum(), False),
        ([0.5, 1, 2, 3], lambda x, a: x @ mx.linalg.eigh(a)[1], False),
    ],
)
def test_tied_values_are_reported_where_the_gradient_needs_their_vectors(
    diagonal, use, is_tied, compile
):
    run = fit(trainer_for(network(Spectral(diagonal, use)), compile=compile), steps=1)
    assert codes(run) == [("tied-values", "layers.1")] * is_tied
    assert all(line_of(use) in finding.message for finding in run.findings)


@pytest.mark.parametrize(
    ("rate", "precision", "is_lost"),
    [
        (2e-5, None, True),
        (optim.linear_schedule(0, 4e-5, 99), None, True),
        (1e-2, None, False),
        (2e-5, "bfloat16", False),
    ],
)
def test_bfloat16_updates_that_round_away(rate, precision, is_lost):
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))
    model.set_dtype(mx.bfloat16)
    options = {"precision": precision} if precision else {}
    run = fit(trainer_for(model, optim.Adam(rate), **options), epochs=8)
    assert [code for code, _ in codes(run)] == ["rounded-updates"] * is_lost


@pytest.mark.parametrize(("first", "is_rounded"), [(1000, True), (100, False)])
@pytest.mark.parametrize("ids_of", [lambda x: x[:, 0], lambda x: x[:, 0] - 1])
def test_ids_that_bfloat16_would_change(ids_of, first, is_rounded):
    model = Table(lambda table, x: table(ids_of(x).astype(mx.int32)), rows=2000)
    x = np.stack([first + np.arange(20), X[:, 0]], axis=1).astype(np.float32)
    run = fit(trainer_for(model, precision="bfloat16"), x)
    assert [code for code, _ in codes(run)] == ["rounded-ids"] * is_rounded


def test_ids_under_a_mask_of_bfloat16_are_not_rounded():
    def look_up(table, ids):
        return table((ids * (ids > 0).astype(mx.bfloat16).astype(mx.float32)).astype(mx.int32))

    assert not fit(trainer_for(Table(look_up, rows=2000)), 1000 + np.arange(20)).findings


@pytest.mark.parametrize("tie", [lambda weight: weight, mx.transpose])
def test_weights_tied_by_assignment_are_reported_and_a_shared_layer_is_not(tie):
    model = network(nn.Linear(4, 4))
    model.layers[1].weight = tie(model.layers[0].weight)
    (finding,) = fit(trainer_for(model)).findings
    assert finding.code == "untied-weights"
    assert "'layers.1.weight' and 'layers.0.weight'" in finding.message
    shared = nn.Linear(4, 4)
    assert not fit(trainer_for(network(shared, shared))).findings


def test_a_validation_figure_that_is_not_finite():
    class Fragile(nn.Module):
        def __call__(self, x):
            return x if self.training else x / 0

    run = fit(trainer_for(network(Fragile())), epochs=2, validation_data=(X, Y))
    assert [code for code, _ in codes(run)] == ["non-finite-validation"]
    assert run.status == "finished"


@pytest.mark.parametrize("steps", [10, 21, 300])
def test_a_model_that_gets_no_gradient_at_all(steps):
    trainer = trainer_for(nn.Linear(4, 3), loss=lambda out, y: (out.argmax(-1) != y).mean())
    (finding,) = fit(trainer, y=LABELS, steps=steps).findings
    assert (finding.code, finding.step) == ("no-gradient", min(steps, 20))


def test_a_model_that_a_callback_leaves_in_evaluation_mode():
    model = network(nn.Dropout(0.5))
    assert not fit(trainer_for(model), callbacks=[lambda _: model.layers[1].eval()]).findings
    run = fit(trainer_for(model), callbacks=[lambda _: model.eval()])
    assert codes(run) == [("evaluation-mode", "")]


def test_an_integer_table_on_the_root_is_no_idle_layer():
    model = network()
    model.order = mx.arange(4)
    for _ in range(2):
        assert not fit(trainer_for(model), epochs=10).findings


def test_a_layer_that_is_used_rarely_is_no_idle_layer():
    class Expert(nn.Linear):
        def __call__(self, x):
            return x + super().__call__(x) * (len(x) == 1)

    batches = [(X[:2], Y[:2])] * 59 + [(X[:1], Y[:1])]
    run = fit(trainer_for(network(Expert(4, 4)), optim.SGD(0.01)), batches, None, epochs=5)
    assert not run.findings


def test_graphs_for_new_shapes_are_no_leak():
    def objective(model, x, y):
        return mse(model, x, y) + 0 * mx.array(np.ones(2**19, np.float32)).sum()

    batches = [(X[:rows], Y[:rows]) for rows in range(1, 21) for _ in range(15)]
    run = fit(trainer_for(network(), optim.SGD(0.01), objective=objective), batches, None)
    assert not run.findings

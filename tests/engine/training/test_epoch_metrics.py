import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

import workbench as wb
from tests.engine.plain import LABELS, X, Y, fit, network, rows, trainer_for

NAMES = ["f1", "precision", "recall", "auc"]


class Identity(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = mx.array(1.0)

    def __call__(self, x):
        return x * self.scale


def measured(logits, targets, loss, **options):
    trainer = trainer_for(Identity(), loss=loss, metrics=NAMES, compile=False, **options)
    values = trainer.evaluate(logits.astype(np.float32), targets, batch_size=7)
    return [values[name] for name in NAMES]


def by_sklearn(truth, guess, scores, average):
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        truth, guess, average=average, zero_division=0
    )
    return pytest.approx(
        [f1, precision, recall, metrics.roc_auc_score(truth, scores, multi_class="ovr")]
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_scores_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    logits = rng.integers(-3, 4, (60, 4)) / 2.0  # There are ties.
    several, labels = (rng.random((60, 4)) < 0.3).astype(int), rng.permutation(60) % 4
    one, first = several[:, 0], logits[:, 0]

    expected = by_sklearn(one, first > 0, first, "binary")
    for column in (first, first[:, None]):
        assert measured(column, one, "binary_cross_entropy") == expected
    two = logits[:, :2]
    expected = by_sklearn(one, two.argmax(1), two[:, 1] - two[:, 0], "binary")
    assert measured(two, one, "cross_entropy") == expected
    expected = by_sklearn(several, logits > 0, logits, "macro")
    for loss in ("binary_cross_entropy", "mse"):
        assert measured(logits, several, loss) == expected

    logits = rng.normal(size=(60, 4)).astype(np.float32) - [0, 0, 0, 9 * (seed % 2)]
    expected = by_sklearn(labels, logits.argmax(1), softmax(logits, 1), "macro")
    assert measured(logits, labels, "cross_entropy") == expected
    assert measured(logits, np.eye(4)[labels], "mse") == expected
    padded = np.concatenate([labels.reshape(20, 3), np.full((20, 1), -100)], axis=1)
    tokens = np.concatenate([logits.reshape(20, 3, 4), np.ones((20, 1, 4))], axis=1)
    assert measured(tokens, padded, "cross_entropy") == expected


def test_a_perfect_classifier_scores_one_on_sorted_data_and_a_lone_class_has_no_auc():
    labels = np.repeat(np.arange(4), 7)
    assert measured(np.eye(5)[labels], labels, "cross_entropy") == [1, 1, 1, 1]
    assert np.isnan(measured(np.ones(9), np.ones(9), "binary_cross_entropy")[3])


def test_masks_are_one_class_and_ignored_labels_are_left_out_of_several():
    rng = np.random.default_rng(0)
    logits, masks = rng.normal(size=(9, 5, 4)), (rng.random((9, 5, 4)) < [0, 0, 0.5, 0.5]) * 1
    flat = logits.ravel()
    assert measured(logits, masks, "mse") == by_sklearn(masks.ravel(), flat > 0, flat, "binary")
    logits, labels = logits.reshape(-1, 4)[:, 2:], masks.reshape(-1, 4)[:, 2:]
    first = measured(logits[:, 0], labels[:, 0], "mse")
    second = measured(logits[9:, 1], labels[9:, 1], "mse")
    labels[:9, 1] = -100
    assert measured(logits, labels, "mse") == pytest.approx(np.mean([first, second], axis=0))


def test_a_function_gets_all_of_the_validation_set_and_the_step_stays_compiled(gpu):
    calls = []

    def median(outputs, targets):
        calls.append((outputs, targets))
        return np.median(np.abs(outputs - targets))

    trainer = trainer_for(network(nn.Dropout(0.5)), epoch_metrics={"median": median}, gpu=gpu)
    run = fit(trainer, epochs=2, validation_data=(X, Y))
    assert len(calls) == 2 and rows(trainer) == []
    np.testing.assert_allclose(calls[-1][0], trainer.predict(X), atol=1e-6)
    np.testing.assert_array_equal(calls[-1][1], Y)
    assert run.history["val_median"] == pytest.approx([np.median(abs(o - t)) for o, t in calls])


def test_what_cannot_be_measured_is_said(caplog):
    fit(trainer_for(network(), loss="cross_entropy", metrics=["f1"], compile=False), y=LABELS)
    assert "'f1' can be measured on validation data only" in caplog.text
    measured(np.linspace(0, 1, 9), np.arange(9) % 2, "mse")
    assert "If they are probabilities" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["F1"]}, "Did you mean 'f1'"),
        ({"metrics": ["f1"]}, "take the classes 0 to 1"),
        ({"epoch_metrics": [len]}, "must be a dict"),
        ({"epoch_metrics": {"each": lambda o, t: o}}, r"shape \(20, 3\), and must give one number"),
        ({"epoch_metrics": {"mae": lambda o, t: 0}, "metrics": ["mae"]}, "Rename"),
        ({"metrics": ["auc"], "objective": lambda m, x, y: m.layers[0](x)}, r"call model\(x\)"),
    ],
)
def test_bad_metrics_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        trainer_for(network(), compile=False, **options).evaluate(X, Y)

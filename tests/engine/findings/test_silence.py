"""Models that look odd and are sound raise no alarm. `benchmarks/alarms.py` trains more, longer."""

import pytest

from benchmarks import healthy
from benchmarks.planted import alarms

ODDITIES = healthy.oddities(steps=4)
QUICK = {"compile": False, "stats_every": 1}


@pytest.mark.parametrize(
    "name",
    [
        *("a linear model", "an autoencoder of pixels", "diffusion", "SIREN", "LayerScale"),
        *("branches that start at zero", "squeeze and excitation", "GPT's start in an MLP"),
        *("ten ReLU layers", "batches of one", "a wide MLP at 0.01", "a long warm-up", "a VAE"),
        *("a summed loss", "contrastive", "an autoencoder of bytes", "cosines", "a hash grid"),
        *("an answer that is scaled to whole numbers", "a model that scales its pixels"),
        *("decibels before a BatchNorm", "Fourier features", "masked actions", "trained switches"),
        *("a temperature", "pixels that the loss scales back"),
    ],
)
def test_an_oddity(name):
    assert not alarms(ODDITIES[name](**QUICK))


@pytest.mark.parametrize(
    "name",
    [
        "large targets at 0.1",
        "decay to zero",
        "a start at 0.01",
        "a hidden layer that starts at zero",
    ],
)
def test_an_oddity_that_takes_longer_to_show(name):
    assert not alarms(healthy.oddities(steps=20)[name](**QUICK))


@pytest.mark.parametrize(("place", "name"), [*enumerate(healthy.ARCHITECTURES)][:12])
def test_an_architecture_of_mlx_lm(place, name):
    how = healthy.TUNINGS[place % len(healthy.TUNINGS)]
    assert not alarms(healthy.tune(healthy.language_model(name), how, steps=2, **QUICK))

"""Keyword spotting: a CNN on the MFCCs of one-second clips."""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from workbench.recipes import Outcome
from workbench.recipes.data import downloads
from workbench.recipes.data.audio import Speech, read_speech
from workbench.recipes.data.mfcc import BANDS, MFCC

BATCH_SIZE = 100
FRAMES = 98


def load(data: str | Path | None = None, *, download: bool = True) -> Speech:
    """Your own folder of recordings, or else the Free Spoken Digit Dataset."""
    return read_speech(downloads.locate(downloads.SPOKEN_DIGITS, data, download=download))


class Augment(nn.Module):
    """In training, shifts each clip by up to 100 ms and mixes background noise into most."""

    def __init__(self, rate: int, noise: np.ndarray):
        super().__init__()
        self.max_shift = rate // 10
        self._noise = mx.array(noise) if len(noise) else None

    def __call__(self, waves: mx.array) -> mx.array:
        waves = waves.astype(mx.float32)
        if not self.training:
            return waves
        clips, samples = waves.shape
        padded = mx.pad(waves, [(0, 0), (self.max_shift, self.max_shift)]).flatten()
        rows = mx.arange(clips) * (samples + 2 * self.max_shift)
        shifts = mx.random.randint(0, 2 * self.max_shift + 1, (clips,))
        waves = _stretches(padded, rows + shifts, samples)
        if self._noise is None:
            return waves
        starts = mx.random.randint(0, len(self._noise) - samples + 1, (clips,))
        volume = mx.random.uniform(0, 0.1, (clips, 1)) * mx.random.bernoulli(0.8, (clips, 1))
        return waves + volume * _stretches(self._noise, starts, samples)


def _stretches(signal: mx.array, starts: mx.array, length: int) -> mx.array:
    """`signal[start : start + length]` for each start, as one gather of whole rows."""
    return mx.as_strided(signal, (len(signal) - length + 1, length), (1, 1))[starts]


class TemporalCNN(nn.Module):
    """The default: convolutions along time, with the coefficients as channels."""

    def __init__(self, classes: int, width: int = 64):
        super().__init__()
        self.norm = nn.BatchNorm(BANDS)
        self.blocks = [
            nn.Sequential(
                nn.Conv1d(channels, width, 7, stride=2, padding=3, bias=False),
                nn.BatchNorm(width),
                nn.ReLU(),
            )
            for channels in (BANDS, width, width)
        ]
        self.dropout = nn.Dropout(0.2)
        self.output = nn.Linear(width, classes)

    def __call__(self, mfccs: mx.array) -> mx.array:
        x = self.norm(mfccs)
        for block in self.blocks:
            x = block(x)
        return self.output(self.dropout(x.max(axis=1)))


class LargeCNN(nn.Module):
    """The published network: two wide convolutions over time and frequency."""

    def __init__(self, classes: int):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 64, (20, 8))
        self.dropout1 = nn.Dropout(0.5)
        self.pool = nn.MaxPool2d(2)
        self.conv2 = nn.Conv2d(64, 64, (10, 4))
        self.dropout2 = nn.Dropout(0.5)
        self.output = nn.Linear(64 * (FRAMES // 2) * (BANDS // 2), classes)

    def __call__(self, mfccs: mx.array) -> mx.array:
        x = self.pool(self.dropout1(nn.relu(_convolve_same(self.conv1, mfccs[..., None]))))
        x = self.dropout2(nn.relu(_convolve_same(self.conv2, x)))
        return self.output(x.flatten(1))


def _convolve_same(conv: nn.Conv2d, x: mx.array) -> mx.array:
    """Keep the size of `x`. An even kernel needs uneven padding, which `nn.Conv2d` lacks."""
    padding = [((size - 1) // 2, size // 2) for size in conv.weight.shape[1:3]]
    return conv(mx.pad(x, [(0, 0), *padding, (0, 0)]))


class KeywordSpotter(nn.Module):
    """From waveforms to logits. The features are layers too, so they can be placed."""

    def __init__(self, speech: Speech, *, large: bool = False):
        super().__init__()
        self.augment = Augment(speech.rate, speech.noise)
        self.mfcc = MFCC(speech.rate)
        self.cnn = (LargeCNN if large else TemporalCNN)(len(speech.words))

    def __call__(self, waves: mx.array) -> mx.array:
        return self.cnn(self.mfcc(self.augment(waves)))


def default_epochs(speech: Speech) -> int:
    """Twenty, or on a small set as many as make 200 steps."""
    return max(20, math.ceil(200 / _steps_per_epoch(speech)))


def _steps_per_epoch(speech: Speech) -> int:
    return math.ceil(len(speech.train.y) / BATCH_SIZE)


def make_trainer(
    speech: Speech,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    large: bool = False,
    seed: int = 0,
    **options: Any,
) -> wb.Trainer:
    """A new model, with a learning rate that decays over a run of the given length."""
    mx.random.seed(int(seed))
    model = KeywordSpotter(speech, large=large)
    steps = steps or (epochs or default_epochs(speech)) * _steps_per_epoch(speech)
    peak = 1e-4 if large else 5e-3
    optimizer = optim.Adam(optim.cosine_decay(peak, steps, peak / 50), bias_correction=True)
    options = {"name": "keywords", "metrics": ["accuracy"], **options}
    return wb.Trainer(model, optimizer, loss="cross_entropy", seed=seed, **options)


def train(
    data: str | Path | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    large: bool = False,
    resume: str | Path | None = None,
    **options: Any,
) -> Outcome:
    """Train on the training clips, and test once."""
    speech = load(data)
    trainer = make_trainer(speech, epochs=epochs, steps=steps, large=large, **options)
    run = trainer.fit(
        *speech.train,
        epochs=default_epochs(speech) if epochs is None and steps is None else epochs,
        steps=steps,
        resume=resume,
        batch_size=BATCH_SIZE,
        validation_data=speech.validation if len(speech.validation.y) else None,
    )
    accuracy = trainer.evaluate(*speech.test, batch_size=BATCH_SIZE)["accuracy"]
    return Outcome(trainer, run, speech.name, {"test_accuracy": accuracy})

"""Mel-frequency cepstral coefficients as an MLX layer, so that they can be placed and profiled."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

BANDS = 40
LOWEST_HZ, HIGHEST_HZ = 20, 4_000
FLOOR = 1e-6  # Added to each band's power, to keep the logarithm of silence finite.


class MFCC(nn.Module):
    """Turns waveforms (clips, samples) into (clips, frames, 40): 30 ms windows every 10 ms.

    Each frame gets a Hann window, its power spectrum, triangular filters on the HTK mel scale,
    a natural logarithm and an orthonormal cosine transform. One second gives 98 frames.
    """

    def __init__(self, rate: int):
        super().__init__()
        self.window_length, self.hop = round(0.03 * rate), round(0.01 * rate)
        self.fft_length = 1 << (self.window_length - 1).bit_length()
        # The underscores keep these constants out of the model's parameters.
        self._window = mx.array(np.hanning(self.window_length + 1)[:-1], mx.float32)
        self._filters = mx.array(_mel_filters(np.fft.rfftfreq(self.fft_length, 1 / rate)))
        self._cosines = mx.array(_cosine_transform())

    def __call__(self, waves: mx.array) -> mx.array:
        clips, samples = waves.shape
        count = 1 + (samples - self.window_length) // self.hop
        frames = mx.as_strided(waves, (clips, count, self.window_length), (samples, self.hop, 1))
        spectrum = mx.fft.rfft(frames * self._window, n=self.fft_length)
        power = mx.square(mx.real(spectrum)) + mx.square(mx.imag(spectrum))
        return mx.log(power @ self._filters + FLOOR) @ self._cosines


def _mel_filters(frequencies: np.ndarray) -> np.ndarray:
    """Triangles that each rise from one neighbour's peak and fall to the other's."""
    peaks = np.geomspace(700 + LOWEST_HZ, 700 + HIGHEST_HZ, BANDS + 2) - 700  # Even in mels.
    triangles = [np.interp(frequencies, peaks[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    return np.stack(triangles, axis=1).astype(np.float32)


def _cosine_transform() -> np.ndarray:
    index = np.arange(BANDS)
    cosines = np.cos(np.pi * np.outer(index + 0.5, index) / BANDS)
    return (cosines / np.linalg.norm(cosines, axis=0)).astype(np.float32)

"""Values that are far too large or too small, and the first layer that makes them so."""

import itertools
import math

import mlx.core as mx

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Evidence, Fault, Link

_LARGE_INPUT, _SMALL_INPUT = 20, 1e-4
# One layer explodes if it multiplies by so much, and its weights account for that or it is plain.
_GAIN, _WEIGHT_GAIN, _PLAIN_GAIN = 10, 15, 100
# Several do if their outputs reach this many times the usual size, at first and later on.
_GROWTH, _LATER_GROWTH = 100, 1000
# The least that a sound start leaves of a signal: in a layer, in a table, and in a pooling.
_USUAL_GAIN, _USUAL_ENTRY, _USUAL_POOLING = 0.4, 0.02, 0.005
_FAINT, _SHRINKAGE, _LOST = 3e-3, 0.02, 1e-5
_FLOAT16_LIMIT = 65504


def unscaled_input(evidence: Evidence) -> Fault | None:
    for point, layer in evidence.inputs.items():
        moments, gain = evidence.signals[point].moments, evidence.weight_gain(layer)
        if not gain or not evidence.is_trained(layer) or evidence.feeder_of(point) is not None:
            continue
        size = moments.rms
        is_small = evidence.is_fresh and 0 < size * max(gain, 1) < _SMALL_INPUT
        if is_small or _LARGE_INPUT <= size * min(10 * gain, 1) < math.inf:
            message = (
                f"The input of {layer_name(layer)} runs from {moments.low:.3g} to "
                f"{moments.high:.3g}, and a layer learns best from values of about 1. Scale the "
                "data: divide pixels by 255, or give each column a mean of 0 and a standard "
                "deviation of 1."
            )
            return Fault("unscaled-input", layer, message, 1 if evidence.is_first else 3)
    return None


def gain(evidence: Evidence, link: Link) -> float:
    before = evidence.rms(link.source)
    return evidence.typical(link.point) / before if before else 0.0


def exploding(evidence: Evidence) -> Fault | None:
    for point, (layer, *_) in evidence.points.items():
        is_hidden = point in evidence.hidden
        usual = evidence.target_size if is_hidden else evidence.data_size
        if is_hidden and not (layer in evidence.weights or point in evidence.inputs):
            continue  # A layer with no weights may be meant to take large values, such as times.
        if not (size := evidence.rms(point)) >= 3 * usual:
            continue
        if (link := _amplifier(evidence, point, evidence.typical(point) / usual)) is None:
            continue
        if not evidence.may_be_blamed(link.layer) or evidence.is_normalisation(link.layer):
            return None  # All that follows is large for the same reason.
        where = "" if link.point == point else f", and they reach {size:.3g} in {layer_name(layer)}"
        message = (
            f"The outputs explode from {layer_name(link.layer)} on: it turns values of about "
            f"{evidence.rms(link.source):.3g} into {evidence.rms(link.point):.3g}{where}. Give it "
            "smaller weights to start with, or normalise its output. If they grew in training, "
            "lower the learning rate."
        )
        return Fault("exploding", link.layer, message)
    return None


def _amplifier(evidence: Evidence, point: int, excess: float) -> Link | None:
    """The link that has made `point` so many times too large, if that is a fault."""
    links = _climb_to(evidence, point)
    for link in links:
        by_weights = evidence.weight_gain(link.layer) or 0.0
        multiplies = evidence.rms(link.point) >= _GAIN * evidence.rms(link.source)
        if multiplies and by_weights >= _WEIGHT_GAIN:
            return link
        if excess >= 10 and gain(evidence, link) >= _PLAIN_GAIN:
            return link
    growth = _GROWTH if evidence.is_fresh else _LATER_GROWTH
    start = min((evidence.rms(link.source) for link in links), default=math.inf)
    if excess < growth or evidence.typical(point) < growth * start:
        return None
    return _first_of_the_strongest(evidence, links)


def _climb_to(evidence: Evidence, point: int) -> list[Link]:
    """The links from the last values of an ordinary size up to `point`, in order."""
    way = evidence.way_to(point, evidence.rms)
    return list(itertools.takewhile(lambda link: not evidence.rms(link.point) <= 1, way))[::-1]


def _first_of_the_strongest(evidence: Evidence, links: list[Link]) -> Link | None:
    gains = [gain(evidence, link) for link in links]
    least = max(math.sqrt(max(gains, default=0)), 1.2)
    return next((link for link, factor in zip(links, gains, strict=True) if factor >= least), None)


def near_overflow(evidence: Evidence) -> Fault | None:
    for point, (layer, *_) in evidence.points.items():
        moments, _, dtype, _ = evidence.signals[point]
        # A mask holds the type's lowest value, or minus infinity, on purpose.
        peak = max(moments.high, -moments.low if moments.low > -0.99 * _FLOAT16_LIMIT else 0)
        if dtype != mx.float16 or not peak >= _FLOAT16_LIMIT / 4:
            continue
        if (link := next(evidence.way_to(point, evidence.rms), None)) is None:
            continue  # It is the data.
        links = [each for each in _climb_to(evidence, point) if gain(evidence, each) >= _GAIN]
        first = (_first_of_the_strongest(evidence, links) or link).layer
        cause = "" if first == layer else f" They become large in {layer_name(first)}."
        message = (
            f"The float16 outputs of {layer_name(layer)} reach {peak:,.0f}, and that type "
            f"overflows at {_FLOAT16_LIMIT:,}.{cause} Use bfloat16 or float32 there, or scale its "
            "weights down."
        )
        return Fault("near-overflow", first, message)
    return None


def vanishing(evidence: Evidence) -> Fault | None:
    """It goes by how much samples differ, since a bias keeps an output large that tells nothing."""

    def variation(point: int | None) -> float:
        return 1.0 if point is None else evidence.signals[point].variation

    for point, taker in evidence.inputs.items():
        if not variation(point) < _FAINT:
            continue
        links = list(evidence.way_to(point, variation))
        shares = [
            _share_kept(evidence, link, variation(link.point), variation(link.source))
            for link in links
        ]
        if not links or 0 in shares:  # A layer that starts at zero is meant to.
            continue
        totals = list(itertools.accumulate(shares, lambda a, b: a * b))
        if min(totals) < _SHRINKAGE:
            count = totals.index(min(totals)) + 1
            weak = [n for n in range(count) if shares[n] <= math.sqrt(min(shares[:count]))]
            link = links[weak[-1]]
        elif 0 < variation(point) < _LOST * max(variation(link.source) for link in links):
            link = max(
                (link for link in links if link.layer in evidence.weights),
                key=lambda link: variation(link.source),
                default=links[0],
            )
        else:
            continue
        if not evidence.may_be_blamed(link.layer):
            return None
        message = (
            f"The signal vanishes from {layer_name(link.layer)} on: where it reaches "
            f"{layer_name(taker)}, the samples of a batch differ by only {variation(point):.2g}. "
            "Give the layers between larger weights to start with, as nn.init.he_normal does, or "
            "add normalisation or residual connections."
        )
        return Fault("vanishing", link.layer, message)
    return None


def _share_kept(evidence: Evidence, link: Link, after: float, before: float) -> float:
    """What the link leaves of the signal, against the least that is usual."""
    by_weights = evidence.weight_gain(link.layer)
    if link.source is None:  # A table may well give every sample the same rows.
        return evidence.rms(link.point) / _USUAL_ENTRY
    if not before or not math.isfinite(before):
        return 1.0
    if by_weights is None:
        return after / before if after > before else min(after / before / _USUAL_POOLING, 1)
    if not after:  # Beside a bias, a tiny signal is rounded away altogether.
        return min(by_weights / _USUAL_GAIN, 1)
    return after / before / _USUAL_GAIN


def amplifies(evidence: Evidence, layer: str) -> bool:
    """Whether `layer` still makes its values several times larger, or cannot be measured."""
    points = [address for address, point in evidence.points.items() if point.layer == layer]
    links = (link for p in points for link in itertools.islice(evidence.way_to(p, evidence.rms), 1))
    return any(not gain(evidence, link) < 2 for link in links)

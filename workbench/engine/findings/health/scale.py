"""Values that are far too large, and the first layer that makes them so."""

import itertools
import math
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Evidence, Fault, Link
from workbench.engine.findings.health.history import HUGE_WEIGHTS

_LARGE_INPUT, _SMALL_INPUT = 20, 1e-4
# One layer explodes if it has huge weights and multiplies by the first, or else by the second.
_GAIN, _PLAIN_GAIN = 10, 100
_ANSWER_GAIN = 120  # CLIP multiplies its cosines by up to 100.
# Several do if their outputs reach this many times the usual size, when drawn and when learned.
_GROWTH, _LEARNED_GROWTH, _LEAST_GAIN = 100, 1000, 1.2
_FLOAT16_LIMIT = 65504
_NORMS = (nn.BatchNorm, nn.GroupNorm, nn.InstanceNorm, nn.LayerNorm, nn.RMSNorm)


def unscaled_input(evidence: Evidence) -> Iterator[Fault]:
    for point, layer in evidence.inputs.items():
        moments, gain = evidence.signals[point].moments, evidence.weight_gain(layer)
        if not gain or not evidence.is_trained(layer) or evidence.feeder_of(point) is not None:
            continue
        size = moments.rms
        is_small = 0 < size * max(gain, 1) < _SMALL_INPUT
        is_large = _LARGE_INPUT <= size * min(10 * gain, 1) < math.inf
        if is_small or (is_large and not _is_normalised_next(evidence, layer)):
            message = (
                f"The input of {layer_name(layer)} runs from {moments.low:.3g} to "
                f"{moments.high:.3g}, and a layer learns best from values of about 1. Scale the "
                "data: divide pixels by 255, or give each column a mean of 0 and a standard "
                "deviation of 1."
            )
            yield Fault("unscaled-input", layer, message, point, 1 if evidence.is_first else 3)
            return  # Other layers may take the same data.


def _is_normalised_next(evidence: Evidence, layer: str) -> bool:
    """Then the size of its input makes no difference, as with decibels before a BatchNorm."""
    outputs = {visit.output for visit in evidence.flow.visits if visit.layer == layer}
    readers = {p.layer for p in evidence.points.values() if not outputs.isdisjoint(p.sources)}
    modules = map(evidence.layers.by_path.get, readers)
    return bool(readers) and all(isinstance(module, _NORMS) for module in modules)


def exploding(evidence: Evidence) -> Iterator[Fault]:
    for point, (layer, _, activation, _) in evidence.points.items():
        is_hidden = point in evidence.hidden
        usual = evidence.target_size if is_hidden else evidence.data_size
        if is_hidden and not (evidence.is_weighted(point) or point in evidence.inputs):
            continue  # A layer with no weights may be meant to take large values, such as times.
        if not (size := evidence.rms(point)) > 1 or activation == "periodic":
            continue
        links, typical = _climb_to(evidence, point), evidence.typical(point)
        amplifiers = [link for link in links if _amplifies(evidence, link, point, usual)]
        amplifiers = [_first_with(evidence, links[: links.index(k) + 1]) for k in amplifiers]
        for link in amplifiers or _start_of_growth(evidence, links, typical / usual):
            if not evidence.may_be_blamed(link.layer) or evidence.is_normalisation(link.layer):
                return  # All that follows is large for the same reason.
            where = f", and they reach {size:.3g} in {layer_name(layer)}" * (link.point != point)
            message = (
                f"The outputs explode from {layer_name(link.layer)} on: it turns values of about "
                f"{evidence.rms(link.source):.3g} into {evidence.rms(link.point):.3g}{where}. Give "
                "it smaller weights to start with, or normalise its output. If they grew in "
                "training, lower the learning rate."
            )
            has_leapt = evidence.have_weights_leapt(link.layer)
            yield Fault("exploding", link.layer, message, link.point, needs_trouble=not has_leapt)


def _amplifies(evidence: Evidence, link: Link, end: int, usual: float) -> bool:
    """Whether it explodes by itself, on the way to `end`, where values of `usual` size would do."""
    is_weighted, is_hidden = evidence.is_weighted(link.point), link.point in evidence.hidden
    if is_hidden and (not is_weighted or evidence.is_drawn(link.layer)):
        usual = 1
    elif evidence.target_size > max(1, evidence.rms(link.point) / 3):
        return False  # Large targets need a large answer, and weights learn to give it.
    if is_weighted and evidence.weight_gain(link.layer) >= HUGE_WEIGHTS:
        # A layer that prepares its own input may normalise its weights too, to give cosines.
        is_own = link.source is not None and evidence.points[link.source].layer == link.layer
        if is_own and evidence.weight_gain(link.layer) < _PLAIN_GAIN:
            return False
        multiplies = evidence.rms(link.point) >= _GAIN * evidence.rms(link.source)
        return multiplies and evidence.rms(end) > usual and evidence.stands_out(link.layer)
    least_size, least_gain = (2, _PLAIN_GAIN) if is_hidden else (5, _ANSWER_GAIN)
    is_large = evidence.gain(link) >= least_gain and evidence.typical(end) >= least_size * usual
    return is_large and _only_scales(evidence, link)


def _first_with(evidence: Evidence, links: list[Link]) -> Link:
    """The last of `links`, or the first of the large random matrices that lead straight to it."""
    first = links[-1]
    for link in links[-2::-1]:
        if evidence.is_weighted(link.point):
            is_large = evidence.weight_gain(link.layer) > 2 and evidence.gain(link) >= _LEAST_GAIN
            if not (is_large and evidence.is_product(link.point) and evidence.is_drawn(link.layer)):
                break
            first = link
    return first


def _only_scales(evidence: Evidence, link: Link) -> bool:
    """A sum, such as a loss, is large by nature. So may be what prepares the data, or pixels."""
    count = evidence.signals[link.point].moments.count
    if evidence.is_weighted(link.point) and evidence.matrices(link.layer):
        return count > 1
    if link.source is None or evidence.feeder_of(link.source) is None:
        return False
    source = evidence.signals[link.source].moments
    are_shares = 0 < source.low <= source.high <= 1 and source.mean > 0.3
    return count >= source.count and (link.point in evidence.hidden or not are_shares)


def _start_of_growth(evidence: Evidence, links: list[Link], excess: float) -> list[Link]:
    """The link from which several layers explode together, if they do."""
    if excess < _GROWTH:
        return []
    # Pretrained transformers have massive values too, but only two matrices follow a norm there.
    weighted = (link for link in links[::-1] if evidence.is_weighted(link.point))
    since_norm = itertools.takewhile(lambda link: evidence.matrices(link.layer), weighted)
    chain = [link for link in since_norm if evidence.weight_gain(link.layer) > 1][::-1]
    chain = [link for link in chain if evidence.gain(link) >= _LEAST_GAIN]
    growth = _LEARNED_GROWTH if any(evidence.is_learned(k.layer) for k in chain) else _GROWTH
    if excess < growth:
        return []
    if len(chain) < 3 or evidence.rms(links[-1].point) < growth * evidence.rms(chain[0].source):
        return []
    return chain[:1]


def still_amplifies(evidence: Evidence, layer: str) -> bool:
    """Whether a layer that exploded would still, though its input may have died away."""
    points = [address for address, point in evidence.points.items() if point.layer == layer]
    links = (k for p in points for k in itertools.islice(evidence.way_to(p, evidence.rms), 1))
    return evidence.weight_gain(layer) >= HUGE_WEIGHTS or any(
        evidence.gain(link) >= _GAIN or not evidence.rms(link.source) for link in links
    )


def _climb_to(evidence: Evidence, point: int) -> list[Link]:
    """The links from the last values of an ordinary size up to `point`, in order."""
    way = evidence.way_to(point, evidence.rms)
    return list(itertools.takewhile(lambda link: not evidence.rms(link.point) <= 1, way))[::-1]


def near_overflow(evidence: Evidence) -> Iterator[Fault]:
    for point, (layer, *_) in evidence.points.items():
        moments, _, dtype, _ = evidence.signals[point]
        # A mask holds the type's lowest value, or minus infinity, on purpose.
        peak = max(moments.high, -moments.low if moments.low > -0.99 * _FLOAT16_LIMIT else 0)
        if dtype != mx.float16 or not peak >= _FLOAT16_LIMIT / 4:
            continue
        if (link := next(evidence.way_to(point, evidence.rms), None)) is None:
            continue  # It is the data.
        first = max([link, *_climb_to(evidence, point)], key=evidence.gain)
        first = first if evidence.gain(first) >= _GAIN else link
        cause = f" They become large in {layer_name(first.layer)}." * (first.layer != layer)
        message = (
            f"The float16 outputs of {layer_name(layer)} reach {peak:,.0f}, and that type "
            f"overflows at {_FLOAT16_LIMIT:,}.{cause} Use bfloat16 or float32 there, or scale its "
            "weights down."
        )
        yield Fault("near-overflow", first.layer, message, first.point)
        return  # All that follows is large for the same reason.

"""Finds the cheapest placement under a cost model, and the fastest of several by timing them."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

# In `CostModel.crossings`, these stand for the ops that cannot move from a device.
ON_GPU, ON_CPU = ("gpu",), ("cpu",)
Node = str | tuple[str]

# A smaller gain is not worth a change, however steady the clock.
LEAST_GAIN = 0.05
ROUNDS = 7
# A step this many times as slow as another, and slower by this many seconds, needs no second try.
_HOPELESS_FACTOR, _HOPELESS_SECONDS = 4, 0.02


@dataclass
class CostModel:
    """What each placement is expected to cost, in milliseconds.

    Attributes:
        layers: Each movable layer's time on the GPU and on the CPU.
        crossings: What a pair adds if its two sides are on different devices.
    """

    layers: dict[str, tuple[float, float]] = field(default_factory=dict)
    crossings: defaultdict[tuple[Node, Node], float] = field(
        default_factory=lambda: defaultdict(float)
    )


def cheapest(model: CostModel) -> dict[str, str]:
    """Each layer's device. With two devices this is a minimum cut, so the answer is exact.

    A layer cut off from `ON_GPU` pays its time on the CPU, and the other way round.
    """
    # Whole nanoseconds, so that rounding cannot leave a sliver of capacity.
    room: defaultdict[Node, defaultdict[Node, int]] = defaultdict(lambda: defaultdict(int))
    for layer, (gpu, cpu) in model.layers.items():
        room[ON_GPU][layer] += round(max(cpu - gpu, 0) * 1e6)
        room[layer][ON_CPU] += round(max(gpu - cpu, 0) * 1e6)
    for (first, second), cost in model.crossings.items():
        room[first][second] += round(cost * 1e6)
        room[second][first] += round(cost * 1e6)
    while True:
        came_from = _reachable(room)
        if ON_CPU not in came_from:
            return {layer: "gpu" if layer in came_from else "cpu" for layer in model.layers}
        # Push flow along every path to `ON_CPU` that this search found.
        for last in [node for node in came_from if node != ON_CPU and room[node][ON_CPU]]:
            path: list[tuple[Node, Node]] = [(last, ON_CPU)]
            while (node := path[-1][0]) != ON_GPU:
                path.append((came_from[node], node))
            flow = min(room[start][end] for start, end in path)
            for start, end in path:
                room[start][end] -= flow
                room[end][start] += flow


def _reachable(room: Mapping[Node, Mapping[Node, int]]) -> dict[Node, Node]:
    """Each node that flow from `ON_GPU` can reach, and the one before it on a shortest path."""
    came_from: dict[Node, Node] = {ON_GPU: ON_GPU}
    queue: deque[Node] = deque([ON_GPU])
    while queue:
        node = queue.popleft()
        for neighbour, capacity in room[node].items():
            if capacity and neighbour not in came_from:
                came_from[neighbour] = node
                if neighbour != ON_CPU:
                    queue.append(neighbour)
    return came_from


def is_hopeless(seconds: float, to_beat: float) -> bool:
    return seconds > max(_HOPELESS_FACTOR * to_beat, to_beat + _HOPELESS_SECONDS)


def race(
    timers: Mapping[str, Callable[[], float]], holder: str
) -> tuple[str, dict[str, list[float]]]:
    """Time the candidates in turns. Returns the name of the one to keep, and all the timings.

    `holder`, the current one, is kept unless another is clearly faster twice. The best of several
    noisy timings is biased low, so the winner is timed against `holder` again.
    """
    times = _in_turns(timers, holder)
    best = min(times, key=lambda name: np.median(times[name]))
    if best == holder or not _clearly_faster(times[best], times[holder]):
        return holder, times
    again = _in_turns({name: timers[name] for name in (holder, best)}, holder)
    times |= again
    return best if _clearly_faster(again[best], again[holder]) else holder, times


def _in_turns(timers: Mapping[str, Callable[[], float]], holder: str) -> dict[str, list[float]]:
    names = deque(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(ROUNDS):
        for name in names:
            times[name].append(timers[name]())
        fastest = min(times[name][-1] for name in names)
        names = deque(n for n in names if n == holder or not is_hopeless(times[n][-1], fastest))
        names.rotate()
    return times


def _clearly_faster(times: list[float], others: list[float]) -> bool:
    beyond_noise = np.percentile(times, 75) < np.percentile(others, 25)
    return bool(beyond_noise and np.median(times) < (1 - LEAST_GAIN) * np.median(others))

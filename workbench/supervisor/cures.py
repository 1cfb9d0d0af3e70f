"""What to try after each death of a worker, and when to give up."""

import signal
from dataclasses import dataclass

from workbench.engine.placement.routing import WHOLE_STEP
from workbench.records.job.orders import AFTERWARDS, Move, Orders, Position, Window
from workbench.records.job.pulse import STATISTICS, Suspect
from workbench.records.logs import Fallback
from workbench.records.profile import size

MOST_WORKERS = 40
# That many in a row may die with no op found and no step gained.
MOST_FRUITLESS = 6
_MOST_MOVES = 20
_WIDTHS = (2, 8, 32, 128)
_LESS_MEMORY = 0.75


class Incurable(Exception):
    """Its text says why no other worker is started."""


@dataclass(frozen=True)
class Death:
    """`cause` is the start of a sentence. `memory` is MLX's peak, and `resident` the process's."""

    cause: str
    position: Position
    suspect: Suspect | None
    has_gpu: bool
    is_kill: bool = False
    memory: int = 0
    resident: int = 0

    @property
    def when(self) -> str:
        return (
            "outside a run" if self.position.step == AFTERWARDS else f"at step {self.position.step}"
        )


def cause_of(number: int, hung_for: float | None) -> str:
    if hung_for:
        return f"The process hung for {hung_for:.0f} s"
    words = (signal.strsignal(number) or "").partition(":")[0].lower()
    return f"The process died of {signal.Signals(number).name} ({words})"


class Cures:
    """Changes `orders` after each death."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._furthest = (-1, 0)
        self._deaths = self._fruitless = self._searches = self._moves = 0
        # A probe may hide the crash that it looks for, so two can take turns.
        self._searched: list[Window] = []
        self._cleared: set[tuple[str, ...]] = set()
        self._guess: tuple[int, Fallback] | None = None

    def after(self, death: Death) -> str:
        """Gives what the next worker will do, as a sentence. Raises `Incurable`."""
        orders, (run, step, _) = self._orders, death.position
        # A compiled step may crash only once the probe has let it be compiled again.
        has_repeated = any(window.has(run, step, margin=2) for window in self._searched)
        is_progress = (run, step) > self._furthest and not has_repeated
        self._furthest, self._deaths = max(self._furthest, (run, step)), self._deaths + 1
        self._fruitless = 0 if is_progress else self._fruitless + 1
        if self._deaths >= MOST_WORKERS or self._fruitless >= MOST_FRUITLESS:
            raise Incurable(f"It was given up after {self._deaths} tries.")
        if death.is_kill:
            return self._lower_the_limit(death)
        if has_repeated and self._guess in orders.rows:
            orders.rows.remove(self._guess)
        is_an_op = death.suspect and death.suspect.place and death.suspect != STATISTICS
        if death.suspect and is_an_op and (cure := self._move(death, death.suspect)):
            self._fruitless, self._searched = 0, self._searched[-1:]
            return cure
        return self._do_without(death) if has_repeated else self._search(death)

    def _search(self, death: Death) -> str:
        width = _WIDTHS[min(self._searches, len(_WIDTHS) - 1)]
        self._orders.window, self._searches = Window(death.position, width), self._searches + 1
        self._searched.append(self._orders.window)
        remedy = "It did not happen again, so the run went on from its last checkpoint as it was."
        device = "gpu" if death.has_gpu else "cpu"
        message, step = f"{death.cause} {death.when}.", death.position.step
        row = Fallback("*", "*", "retry", device, device, message, remedy, "", step)
        if step != AFTERWARDS:
            self._orders.rows.append(guess := (death.position.run, row))
            self._guess = guess
        return "It starts again, and goes op by op there to find the cause."

    def _move(self, death: Death, suspect: Suspect) -> str | None:
        moves, place = self._orders.moves, suspect.place
        earlier = [move for move in moves if move.place in (place, ("*", place[1]))]
        if place[1] == "*" and (earlier or place in self._cleared or not death.has_gpu):
            # So it was something that the layer's code had only been handed.
            self._cleared.add(place)
            moves[:] = [move for move in moves if move.place != place]
            return None
        if not death.has_gpu:
            raise Incurable("This machine has no other device to move it to.")
        if earlier or (suspect.device == "cpu" and self._is_all_on_cpu):
            if suspect.device == "cpu" or any(move.device == "cpu" for move in earlier):
                raise Incurable("It crashes on both devices.")
            return None
        message = f"{death.cause} in {'the backward pass' if suspect.is_backward else 'this op'}."
        self._moves += 1
        if self._moves > _MOST_MOVES and suspect.device == "gpu":
            return self._leave_gpu(death)
        moves.append(Move(place, suspect.device, message))
        other = "CPU" if suspect.device == "gpu" else "GPU"
        alike = [m for m in moves if m.place[1] == place[1] and m.device == suspect.device]
        if place[1] != "*" and len(alike) > 1:
            message = f"{death.cause} in this op, in more than one place."
            moves.append(Move(("*", place[1]), suspect.device, message))
            return f"It goes on with every {place[1]} on the {other}."
        return f"It goes on with that on the {other}."

    @property
    def _is_all_on_cpu(self) -> bool:
        return any((move.place, move.device) == WHOLE_STEP for move in self._orders.moves)

    def _do_without(self, death: Death) -> str:
        """No op crashes by itself, so ever more is given up. The likeliest comes first."""
        orders = self._orders
        ways = [
            (death.has_gpu and not orders.outside_on_cpu, self._outside_on_cpu),
            (not orders.is_uncompiled, self._stop_compiling),
            (death.has_gpu and not self._is_all_on_cpu, self._leave_gpu),
        ]
        if death.suspect == STATISTICS:
            ways.insert(0, (death.has_gpu and not orders.statistics_on_cpu, self._sample_on_cpu))
        for is_left, way in [*ways[1:], ways[0]] if death.suspect == Suspect() else ways:
            if is_left:
                return way(death)
        raise Incurable(f"It happened in each of {self._deaths} tries, and in no single op.")

    def _outside_on_cpu(self, death: Death) -> str:
        self._orders.outside_on_cpu = True
        remedy = (
            "What is computed outside the step, such as first weights and data, is on the CPU. To "
            "make that so, begin with mx.set_default_device(mx.cpu)."
        )
        self._add_row(
            "<script>", "*", "crash", "gpu", "cpu", f"{death.cause} outside the step.", remedy
        )
        return "It starts again, with the CPU as MLX's default device."

    def _sample_on_cpu(self, death: Death) -> str:
        self._orders.statistics_on_cpu = True
        message = f"{death.cause} while the layers' statistics were sampled."
        remedy = "They are computed on the CPU. To do without them, pass stats_every=0."
        self._add_row("<statistics>", "*", "crash", "gpu", "cpu", message, remedy)
        return "It goes on with those on the CPU."

    def _stop_compiling(self, death: Death) -> str:
        self._orders.is_uncompiled, device = True, "gpu" if death.has_gpu else "cpu"
        message = f"{death.cause}, though each op works alone."
        remedy = "Nothing is compiled, which is slower. To make that so, pass compile=False."
        self._add_row("*", "compile", "crash", device, device, message, remedy)
        return "It starts again, with nothing compiled."

    def _leave_gpu(self, death: Death) -> str:
        self._orders.moves[:] = [Move(*WHOLE_STEP, f"{death.cause} {death.when}.")]
        return "It starts again, with the whole step on the CPU."

    def _lower_the_limit(self, death: Death) -> str:
        """The system does not say why it kills. A small process loses nothing by this limit."""
        orders = self._orders
        took = max(death.memory, death.resident, 2**26)
        if orders.memory_limit:
            took = min(orders.memory_limit, max(death.memory, 2**26))
        orders.memory_limit = int(took * _LESS_MEMORY)
        limit, device = size(orders.memory_limit), "gpu" if death.has_gpu else "cpu"
        message = f"{death.cause} {death.when}, as happens when the system runs out of memory."
        remedy = f"The run went on under a memory_limit of {limit}. Pass that to start with it."
        orders.rows[:] = [pair for pair in orders.rows if pair[1].op != "limit"]
        self._add_row("*", "limit", "memory", device, device, message, remedy)
        return (
            f"The system does that when memory runs out, so it goes on with a memory_limit of "
            f"{limit}. To end it, use `workbench stop`."
        )

    def _add_row(self, *fields: str) -> None:
        self._orders.rows.append((0, Fallback(*fields, source="")))  # type: ignore[arg-type,misc]

"""The processes that train one model together, through `mlx.distributed`."""

import json
import os
import zlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from workbench.engine.backend.trees import arrays_in, evaluate, with_arrays
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import streams, use_stream
from workbench.errors import DeviceError, StopTraining, WorkbenchError

_LAUNCH_VARIABLES = ("MLX_RANK", "MLX_HOSTFILE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_STOPPED, _FAILED = 1, 2


class Ranks:
    """This process's place in the job, for one run. Alone, it is rank 0 of 1.

    Every exchange begins with a roll call. A rank that leaves, for any reason, answers one last
    roll call to say so, and so no other rank is left waiting for it.
    """

    def __init__(self, *, alone: bool = False) -> None:
        launched = not alone and any(name in os.environ for name in _LAUNCH_VARIABLES)
        self._group = mx.distributed.init() if launched else None
        self.rank = self._group.rank() if self._group else 0
        self.size = self._group.size() if self._group else 1
        self._ended = self.size == 1

    def shard(self, batch: Batch) -> Batch:
        """This rank's samples of `batch`, which may be none. With no data, every rank has one."""
        if self.size == 1 or not batch.parts:
            return batch
        return batch.take(slice(self.rank, None, self.size))

    def total(self, tree: Any) -> Any:
        """The sum of `tree` over the ranks."""
        self._roll_call(0)
        return self._exchange(tree, self._all_sum)

    def mean(self, gradients: Any) -> Any:
        """The mean of `gradients` over the ranks, which MLX sends in a few large messages."""
        if self.size == 1:
            return gradients
        paths = " ".join(dict(tree_flatten(gradients)))
        self._roll_call(0, zlib.crc32(paths.encode(errors="replace")) >> 1)
        return self._exchange(gradients, nn.average_gradients)

    def total_of_values(self, values: dict[str, float]) -> dict[str, float]:
        """The sum of named numbers over the ranks. A rank with no samples may have no names."""
        if self.size == 1:
            return values
        # Rank 0 has a share of every batch, so it knows them.
        names = self.from_leader(list(values))
        sums = self.total(mx.array([values.get(name, 0.0) for name in names]))
        return dict(zip(names, sums.tolist(), strict=True))

    def from_leader(self, value: Any) -> Any:
        """Rank 0's `value`, which is plain JSON."""
        if self.size == 1:
            return value
        text = json.dumps(value).encode() if self.rank == 0 else b""
        length = self.total(mx.array([len(text)])).item()
        received = self.total(mx.array(list(text.ljust(length, b"\0")), mx.int32))
        return json.loads(bytes(received.tolist()))

    def leaders_arrays(self, arrays: list[mx.array]) -> list[mx.array]:
        """Rank 0's `arrays`, so that every rank starts from the same weights."""
        shapes = [number for array in arrays for number in (*array.shape, array.itemsize)]
        if self.from_leader(shapes) != shapes:
            raise WorkbenchError(
                f"Rank {self.rank} has a different model or optimizer from rank 0, and all ranks "
                "must train the same. Build them the same way on every rank."
            )
        with use_stream(streams.cpu):
            return self.total([a if self.rank == 0 else mx.zeros_like(a) for a in arrays])

    def leave(self, *, failed: bool) -> None:
        """Tell the other ranks that this one's run is over."""
        if not self._ended:
            try:
                self._roll_call(_FAILED if failed else _STOPPED)
            except StopTraining:
                return
            except WorkbenchError:
                if not failed:
                    raise

    def _roll_call(self, answer: int, subject: int = 0) -> None:
        """`subject` stands for the parameters that this rank is about to send, if it is."""
        own = [
            [word * (rank == self.rank) for rank in range(self.size)] for word in (answer, subject)
        ]
        answers, subjects = self._exchange(mx.array(own), self._all_sum).tolist()
        self._ended = any(answers)
        if _FAILED in answers:
            raise WorkbenchError(
                f"Rank {answers.index(_FAILED)} failed, so the job ends here. Its own error "
                "says why. The weights are those of the last whole step."
            )
        if _STOPPED in answers:
            raise StopTraining
        if len(set(subjects)) > 1:
            self._ended = True
            raise WorkbenchError(
                "The ranks no longer train the same parameters, so the job ends here. Freeze and "
                "unfreeze the same layers on every rank, at the same step. The weights are those "
                "of the last whole step."
            )

    def _all_sum(self, arrays: list[mx.array], group: Any) -> list[mx.array]:
        return [mx.distributed.all_sum(array, group=group) for array in arrays]

    def _exchange(self, tree: Any, collective: Callable[..., Any]) -> Any:
        arrays = arrays_in(tree)
        evaluate(arrays)
        try:
            with use_stream(streams.cpu):
                evaluate(results := collective(arrays, self._group))
        except RuntimeError as error:
            self._ended = True
            raise DeviceError(
                f"Rank {self.rank} lost contact with another, which has probably died: {error} "
                "Launch the job again with resume= to go on from the latest checkpoint."
            ) from error
        return with_arrays(tree, results)

"""A driving model's queues in host memory."""

import numpy as np

from ..format.families import HistoryQueue
from .samples import Array


class HostQueue:
    """A window that slides along a longer array, so that appending seldom moves the other rows."""

    def __init__(self, queue: HistoryQueue) -> None:
        self.queue = queue
        self._rows, *row_shape = queue.spec.shape
        self._track = np.zeros((4 * self._rows, *row_shape), queue.spec.dtype)
        self._end = self._rows

    def append(self, row: Array) -> None:
        if self._end == len(self._track):
            self._track[: self._rows] = self._track[-self._rows :]
            self._end = self._rows
        self._track[self._end] = row
        self._end += 1

    def take_back(self) -> None:
        """Undoes the last `append`."""
        self._end -= 1

    @property
    def rows(self) -> Array:
        return self._track[self._end - self._rows : self._end]

    def sample(self) -> Array:
        rows, stride = self.rows, self.queue.stride
        sampled: Array = rows.reshape(-1, stride, *rows.shape[1:]).max(axis=1) if self.queue.pooled else rows[::stride]
        return sampled

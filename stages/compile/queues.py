"""A history's queues, as tensors."""

from tinygrad import Tensor

from modelkiln_runtime.format.families import HistoryQueue


def shifted(rows: Tensor, row: Tensor) -> Tensor:
    """Returns the rows with the oldest dropped and `row` added, in new memory.

    A GPU that shifts a buffer in place overwrites rows that it has yet to read.
    """
    newest = row.reshape(1, *rows.shape[1:])
    return rows[1:].cat(newest).contiguous().realize() if rows.shape[0] > 1 else newest


def append(rows: Tensor, row: Tensor) -> None:
    rows.assign(shifted(rows, row)).realize()


def sample(queue: HistoryQueue, rows: Tensor) -> Tensor:
    if queue.pooled:
        return rows.reshape(-1, queue.stride, *rows.shape[1:]).max(axis=1)
    return rows[:: queue.stride]

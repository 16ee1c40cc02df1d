"""The floor: the CPU time that pyarrow needs to write the orders to Parquet, and to do nothing else.

Rates differ by half between machines, so the targets for CPU time are multiples of the floor from the same run.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

from orders import Order, order

ROUNDS = 3
ROWS_PER_BATCH = 100_000

# A separate process holds the rows, since a child's peak memory starts at its parent's.
worker = ProcessPoolExecutor(1)


@cache
def batch(first: int) -> Any:
    """The orders from `first` on, with the types that they have in a lake."""
    import pyarrow as pa

    types = [pa.int64(), pa.int32(), pa.string(), pa.int16(), pa.decimal128(12, 0), pa.float64(), pa.bool_()]
    types += [pa.date32(), pa.timestamp("us"), pa.string(), pa.string(), pa.string()]
    values = zip(*map(order, range(first, first + ROWS_PER_BATCH)), strict=True)
    columns = dict(zip(Order._fields, map(pa.array, values, types), strict=True))
    columns["cents"] = columns["cents"].view(pa.decimal128(12, 2))
    return pa.RecordBatch.from_pydict(columns)


def write(rows: int) -> float:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pa.set_cpu_count(1)
    table = pa.Table.from_batches(map(batch, range(1, rows + 1, ROWS_PER_BATCH))).slice(0, rows)

    def once() -> float:
        start = time.process_time()
        pq.write_table(
            table, pa.BufferOutputStream(), compression="zstd", compression_level=1, use_dictionary=["status"]
        )
        return time.process_time() - start

    return min(once() for _ in range(ROUNDS))


def cpu_seconds(rows: int) -> float:
    """The best of three writes of that many rows, on one thread and into memory."""
    return worker.submit(write, rows).result()

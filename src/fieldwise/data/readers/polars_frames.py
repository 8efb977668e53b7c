"""Operations on Polars frames that also work in a forked child.

Polars' threads do not survive a fork, so a child waits forever in any call that uses them: a query,
and most methods of a `DataFrame`. Most methods of a `Series` run on the calling thread.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fieldwise.arrays import Int64Array

if TYPE_CHECKING:
    import polars as pl

# Reads a query, and writes each of its batches, and then None or an exception, all pickled.
_QUERY_SCRIPT = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
import polars as pl
output, sys.stdout = sys.stdout.buffer, sys.stderr
try:
    query, batch_size = pickle.load(sys.stdin.buffer)
    for frame in query.collect_batches(chunk_size=batch_size):
        pickle.dump(frame, output)
    pickle.dump(None, output)
except (Exception, pl.exceptions.PanicException) as error:
    pickle.dump(pl.exceptions.ComputeError(str(error)), output)
"""

_has_lost_threads = False


def _record_fork() -> None:
    global _has_lost_threads
    _has_lost_threads = "polars" in sys.modules


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_record_fork)


def take_rows(frame: "pl.DataFrame", rows: Int64Array) -> "pl.DataFrame":
    """Return `frame[rows]`."""
    import polars as pl

    return pl.DataFrame([column.gather(rows) for column in frame.get_columns()])


def concat_frames(frames: Sequence["pl.DataFrame"]) -> "pl.DataFrame":
    """Return `pl.concat(frames, how="diagonal_relaxed", rechunk=True)`."""
    import polars as pl

    if len(frames) == 1:
        return frames[0]
    schema = pl.concat([frame.lazy() for frame in frames], how="diagonal_relaxed").collect_schema()
    columns = []
    for name, dtype in schema.items():
        column = pl.Series(name, dtype=dtype)
        for frame in frames:
            values = frame.get_column(name, default=None)
            if values is None:
                values = pl.Series(name, [None] * len(frame))
            column.append(values if values.dtype == dtype else values.cast(dtype))
        columns.append(column.rechunk())
    return pl.DataFrame(columns)


def collect_frame(query: "pl.LazyFrame") -> "pl.DataFrame":
    """Return `query.collect()`."""
    import polars as pl

    if not _has_lost_threads:
        return query.collect()
    frames = list(_run_query_in_subprocess(query, batch_size=None))
    return concat_frames(frames) if frames else pl.DataFrame(schema=query.collect_schema())


def collect_batches(query: "pl.LazyFrame", batch_size: int) -> Iterator["pl.DataFrame"]:
    """Return `query.collect_batches(chunk_size=batch_size)`."""
    if _has_lost_threads:
        return _run_query_in_subprocess(query, batch_size)
    return query.collect_batches(chunk_size=batch_size)


def _run_query_in_subprocess(
    query: "pl.LazyFrame", batch_size: int | None
) -> Iterator["pl.DataFrame"]:
    """Stream the result from a new interpreter. `multiprocessing` refuses to in a pool's worker."""
    import polars as pl

    request = pickle.dumps(sys.path) + pickle.dumps((query, batch_size))
    # With -P, a file in the working directory cannot shadow the standard library.
    command = [sys.executable, "-P", "-c", _QUERY_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            with process.stdin:
                process.stdin.write(request)
            while (result := pickle.load(process.stdout)) is not None:
                if isinstance(result, Exception):
                    raise result
                yield result
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise pl.exceptions.ComputeError("the process that ran the query ended early") from None
        finally:
            process.kill()

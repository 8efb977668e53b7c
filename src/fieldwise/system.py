"""Operating system services: CPU and memory limits, a threaded `map`, and atomic file writes."""

import glob
import os
import shutil
import signal
import socket
import stat
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from fieldwise.locations.paths import PathOrUrl, parse_location
from fieldwise.locations.remote_path import RemotePath
from fieldwise.streams import PathLike as PathLike
from fieldwise.streams import (
    build_write_error,
    check_stream_writable,
    copy_to_stream,
    is_stream,
    report_temporary_file_errors,
    report_write_errors,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

CGROUP_ROOT = Path("/sys/fs/cgroup")
UNIT_RATIO = 1000  # Sizes are displayed in decimal units.
MAX_SIZE_IN_UNIT = 999.5  # At three significant digits, this would be displayed as 1e+03.
MIN_PARALLEL_ITEMS = 2  # A thread pool cannot speed up a single item.
# joblib sets these in each worker process, to that worker's share of the cores.
THREAD_LIMIT_VARIABLES = "OMP_NUM_THREADS", "NUMBA_NUM_THREADS"

# A file is written in a sibling directory named .FILE_NAME.HOST_NAME.PID.RANDOM.draft.
TEMPORARY_SUFFIX = ".draft"
MAX_FILE_NAME_LENGTH = 100  # Truncation limits the length of that directory's name.
MAX_HOST_NAME_LENGTH = 64  # HOST_NAME_MAX on Linux.
# The signals that users, shells and schedulers send, and that end a process without any cleanup.
TERMINATION_SIGNALS = (
    "SIGTERM",
    "SIGHUP",
    "SIGQUIT",
    "SIGALRM",
    "SIGUSR1",
    "SIGUSR2",
    "SIGXCPU",
)


def _read_integers(*paths: Path) -> list[int]:
    """Return the integers in these files, or an empty list if any file is unreadable."""
    with suppress(OSError):
        tokens = [token for path in paths for token in path.read_text().split()]
        return [int(token) for token in tokens if token.isdigit()]
    return []


def _find_cgroup_directories(controller: str) -> list[Path]:
    """Return the cgroup v1 and v2 directories whose `controller` limits apply to this process."""
    directories = [CGROUP_ROOT, CGROUP_ROOT / controller]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup_path = line.split(":", 2)
            if not controllers:  # Version 2 has one hierarchy for all controllers.
                root = CGROUP_ROOT
            elif controller in controllers.split(","):
                root = CGROUP_ROOT / controller
            else:
                continue
            cgroup = Path(cgroup_path.lstrip("/"))
            directories += [root / ancestor for ancestor in (cgroup, *cgroup.parents)]
    return list(dict.fromkeys(directories))


def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quotas allow."""
    n_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for directory in _find_cgroup_directories("cpu"):
        bandwidth = _read_integers(directory / "cpu.max") or _read_integers(
            directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us"
        )
        if len(bandwidth) == 2:  # An unlimited quota is "max" or -1, which leaves only the period.
            quota, period = bandwidth
            n_cores = min(n_cores, max(1, quota // period))
    return n_cores


def _read_thread_limits() -> list[int]:
    """Return the valid values of `THREAD_LIMIT_VARIABLES`. OpenMP lists the outer level first."""
    values = (os.environ.get(name, "").partition(",")[0].strip() for name in THREAD_LIMIT_VARIABLES)
    return [int(value) for value in values if value.isdecimal() and int(value) > 0]


def resolve_thread_count(requested: int | None) -> int:
    """Convert an `n_jobs` value to a thread count, capped at the number of usable cores.

    -1 selects all usable cores, -2 all but one, and so on. None and 0 select as many as
    `THREAD_LIMIT_VARIABLES` allow.
    """
    n_cores = count_usable_cores()
    if not requested:
        return min([n_cores, *_read_thread_limits()])
    return min(requested, n_cores) if requested > 0 else max(1, n_cores + 1 + requested)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within its cgroup and rlimits."""
    import psutil

    usage = psutil.Process().memory_info()
    available_bytes = [psutil.virtual_memory().available]
    for directory in _find_cgroup_directories("memory"):
        for file_name in "memory.max", "memory.limit_in_bytes":
            limits = _read_integers(directory / file_name)
            available_bytes += [limit - usage.rss for limit in limits]
    if sys.platform == "linux":
        import resource

        usage_by_resource = {resource.RLIMIT_AS: usage.vms, resource.RLIMIT_DATA: usage.data}
        for resource_id, used_bytes in usage_by_resource.items():
            soft_limit, _ = resource.getrlimit(resource_id)
            if soft_limit != resource.RLIM_INFINITY:
                available_bytes.append(soft_limit - used_bytes)
    return max(0, int(min(available_bytes)))


def format_bytes(size: float) -> str:
    for unit in "bytes", "kB", "MB", "GB":
        if size < MAX_SIZE_IN_UNIT:
            return f"{size:.3g} {unit}"
        size /= UNIT_RATIO
    return f"{size:,.1f} TB"


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Like `map`, but on a thread pool that runs at most `threads` items ahead of the consumer.

    Each call creates its own pool, because threads do not survive a fork.
    """
    items = iter(items)
    first_items = list(islice(items, MIN_PARALLEL_ITEMS))
    if threads == 1 or len(first_items) < MIN_PARALLEL_ITEMS:
        yield from map(function, chain(first_items, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        # Popping drops the list's references, so each item is freed once it is processed.
        for item in chain((first_items.pop(0) for _ in range(MIN_PARALLEL_ITEMS)), items):
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def _defer_termination() -> Iterator[None]:
    """Postpone a signal that would kill the process until the block has removed its files.

    Only the main thread can do so. Signals that the application handles or ignores are unaffected.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        number
        for name, number in signal.Signals.__members__.items()
        if is_main_thread
        and name in TERMINATION_SIGNALS
        and signal.getsignal(number) == signal.SIG_DFL
    ]
    received: list[int] = []
    try:
        for number in signal_numbers:
            signal.signal(number, lambda number, _: received.append(number))
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _create_temporary_file(path: PathLike) -> Path:
    """Create an empty file in a new sibling directory of `path`.

    That directory also collects any temporary files that a library creates next to this one.
    """
    destination = Path(path).resolve()
    if destination.is_dir():
        raise build_write_error(path, OSError("it is a directory"))
    if destination.exists() and not os.access(destination, os.W_OK):
        raise build_write_error(path, OSError("it is read-only"))
    with report_write_errors(path):
        file_name = destination.name[:MAX_FILE_NAME_LENGTH]
        host_name = socket.gethostname()[:MAX_HOST_NAME_LENGTH]
        directory = tempfile.mkdtemp(
            suffix=TEMPORARY_SUFFIX,
            prefix=f".{file_name}.{host_name}.{os.getpid()}.",
            dir=destination.parent,
        )
        temporary_path = Path(directory, destination.name)
        temporary_path.touch()
    return temporary_path


def _parse_temporary_name(directory: Path) -> tuple[str, str]:
    """Return the part of a temporary directory's name that precedes the PID, and the PID."""
    prefix, pid, _, _ = directory.name.rsplit(".", 3)
    return prefix, pid


def _remove_orphaned_directories(current_directory: Path) -> None:
    """Remove the temporary directories that dead processes of this host left for the same file."""
    prefix, _ = _parse_temporary_name(current_directory)
    for directory in current_directory.parent.glob(f"{glob.escape(prefix)}.*.*{TEMPORARY_SUFFIX}"):
        if directory != current_directory:
            import psutil

            _, pid = _parse_temporary_name(directory)
            if pid.isdigit() and not psutil.pid_exists(int(pid)):
                shutil.rmtree(directory, ignore_errors=True)


def check_writable(path: PathOrUrl) -> None:
    """Raise `FieldwiseError` if `path` cannot be written. Call it before a long computation."""
    path = parse_location(path)
    if isinstance(path, RemotePath):
        with report_write_errors(path):
            path.check_writable()
    elif is_stream(path):
        check_stream_writable(path)
    else:
        with _defer_termination():
            shutil.rmtree(_create_temporary_file(path).parent)


def _compute_permission_mask(source_path: PathLike, group_id: int) -> int:
    """Return the mode bits that a file of `group_id` may have without exceeding `source_path`.

    The owner's bits are not restricted: the output of a read-only file must stay replaceable.
    """
    try:
        source = os.stat(source_path)
    except OSError:  # The source was removed after it was read.
        return stat.S_IRWXU
    if source.st_gid == group_id:
        return stat.S_IRWXU | stat.S_IMODE(source.st_mode)
    # With another group, any user may be in either the "group" or the "other" class of the source.
    shared_bits = (source.st_mode >> 3) & source.st_mode & stat.S_IRWXO
    return stat.S_IRWXU | shared_bits << 3 | shared_bits


@contextmanager
def _create_staging_file() -> Iterator[Path]:
    """Yield an empty file in TMPDIR, which no termination signal can leave behind."""
    with (
        _defer_termination(),
        report_temporary_file_errors(),
        tempfile.TemporaryDirectory(prefix="fieldwise-") as directory,
    ):
        temporary_path = Path(directory, "output")
        temporary_path.touch()
        yield temporary_path


@contextmanager
def _write_to_stream(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write. If the block succeeds, copy it to the stream `path`."""
    with ExitStack() as stack:
        with _create_staging_file() as temporary_path:
            yield temporary_path
            content = stack.enter_context(temporary_path.open("rb"))
        # The file has no name by now, so a signal may end a copy that a full pipe has blocked.
        copy_to_stream(content, path)


@contextmanager
def atomic_write(path: PathOrUrl, *, permissions_source: PathOrUrl | None = None) -> Iterator[Path]:
    """Yield a temporary path to write. If the block succeeds, sync it and rename it to `path`.

    The file gets the mode of the file that it replaces, or the default mode, less any permission
    that `permissions_source` denies to other users. Until the rename, it is in a directory that
    only the owner can access. A stream, such as a pipe or /dev/stdout, gets a copy instead, and
    a URL an upload.

    Termination signals wait for the block, so it must only write, and not compute for long.
    """
    path = parse_location(path)
    if isinstance(path, RemotePath):
        with _create_staging_file() as temporary_path:
            yield temporary_path
            with report_write_errors(path):
                path.upload_file(temporary_path)
        return
    if is_stream(path):
        with _write_to_stream(path) as temporary_path:
            yield temporary_path
        return
    destination = Path(path).resolve()
    with _defer_termination(), report_write_errors(path):
        temporary_path = _create_temporary_file(path)
        try:
            _remove_orphaned_directories(temporary_path.parent)
            mode = (destination if destination.exists() else temporary_path).stat().st_mode
            if isinstance(permissions_source, (str, os.PathLike)):  # A URL has no mode.
                mode &= _compute_permission_mask(permissions_source, temporary_path.stat().st_gid)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.chmod(mode)
            temporary_path.replace(destination)
        finally:
            shutil.rmtree(temporary_path.parent, ignore_errors=True)

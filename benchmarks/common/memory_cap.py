"""A cap on memory that counts the page cache: a child of this process's cgroup, version 1 or 2."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

ADVICE = "Run under `systemd-run --user --scope -p Delegate=yes`, or as root with cgroup version 1"
_ROOT = Path("/sys/fs/cgroup")
_CROWD_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Cap:
    folder: Path
    limit_bytes: int

    def join(self) -> None:
        """What this process and its children allocate from now on counts."""
        _join(self.folder)

    def used_bytes(self) -> int:
        return int(self._file("memory.usage_in_bytes", "memory.current").read_text())

    def enforce(self) -> None:
        self._file("memory.limit_in_bytes", "memory.max").write_text(str(self.limit_bytes))
        with contextlib.suppress(FileNotFoundError):  # A kernel without swap.
            self._file("memory.swappiness", "memory.swap.max").write_text("0")

    def lift(self) -> None:
        limit = self._file("memory.limit_in_bytes", "memory.max")
        limit.write_text("max" if limit.name == "memory.max" else "-1")

    def _file(self, version_1: str, version_2: str) -> Path:
        return self.folder / (version_2 if (self.folder / version_2).exists() else version_1)


@contextlib.contextmanager
def parent_cgroup() -> Iterator[Path]:
    """This process's cgroup, ready to have capped children. Enter it before starting a process."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" in paths:
        yield _ROOT / "memory" / paths["memory"].lstrip("/")
        return
    own = _ROOT / paths[""].lstrip("/")
    controllers = own / "cgroup.subtree_control"
    with contextlib.ExitStack() as undo:
        if "memory" not in controllers.read_text().split():
            # Version 2 hands a controller down only from a cgroup that has no process of its own.
            leaf = undo.enter_context(_child(own, "driver"))
            _join(leaf)
            undo.callback(_move_all, leaf, own)
            controllers.write_text("+memory")
            undo.callback(controllers.write_text, "-memory")
        yield own


@contextlib.contextmanager
def new_cap(parent: Path, limit_bytes: int) -> Iterator[Cap]:
    with _child(parent, "capped") as folder:
        cap = Cap(folder, limit_bytes)
        cap.enforce()
        yield cap


@contextlib.contextmanager
def crowding(left_bytes: int) -> Iterator[None]:
    """A cap for a machine without cgroups or swap: takes all available memory but `left_bytes`."""

    def figure(key: str) -> int:
        lines = Path("/proc/meminfo").read_text().splitlines()
        return 1024 * int(dict(line.split(":") for line in lines)[key].split()[0])

    def take(_: int) -> mmap.mmap:
        memory = mmap.mmap(-1, _CROWD_BYTES, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        ctypes.CDLL(None).memset(ctypes.byref(ctypes.c_char.from_buffer(memory)), 1, _CROWD_BYTES)
        return memory

    if figure("SwapTotal"):
        raise SystemExit("taking memory caps nothing on a machine with swap")
    taken: list[mmap.mmap] = []
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        while (count := (figure("MemAvailable") - left_bytes) // _CROWD_BYTES) > 0:
            taken += threads.map(take, range(count))
    try:
        yield
    finally:
        taken.clear()


def evict(files: Iterable[Path]) -> None:
    """Drops the files from the page cache, except for pages that a process has mapped."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def _child(parent: Path, role: str) -> Iterator[Path]:
    folder = parent / f"overspill-{role}-{os.getpid()}"
    folder.mkdir()
    try:
        yield folder
    finally:
        folder.rmdir()


def _join(folder: Path, process: int | str = 0) -> None:
    (folder / "cgroup.procs").write_text(str(process or os.getpid()))


def _move_all(source: Path, target: Path) -> None:
    for process in (source / "cgroup.procs").read_text().split():
        _join(target, process)

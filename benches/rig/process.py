"""A child process, and what the kernel says that it has used."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_CORES = sorted(os.sched_getaffinity(0))
PROXY_CORE = _CORES[0]
"""The proxy under test has this core to itself."""
LOAD_CORE = _CORES[-1]
"""The vendor and the load share this one."""


class BenchError(Exception):
    """A job could not measure what it set out to."""


def pinned(command: Sequence[str], core: int | None) -> list[str]:
    return [*command] if core is None else ["taskset", "-c", str(core), *command]


@contextmanager
def on_load_core() -> Iterator[None]:
    """Keeps this thread off the proxy's core while it is itself the load."""
    os.sched_setaffinity(0, [LOAD_CORE])
    try:
        yield
    finally:
        os.sched_setaffinity(0, _CORES)


def free_port() -> int:
    """A port for a server that cannot pick its own."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Process:
    """Runs until `stop`, with all of its output in `log`."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        core: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name = Path(command[0]).name
        self.log = log
        with log.open("ab") as output:
            self.child = subprocess.Popen(
                pinned(command, core),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
            )

    def stop(self) -> None:
        """Asks first, since a build that profiles itself writes its counts only as it exits."""
        self.child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(2)
        self.child.kill()
        self.child.wait()

    def until(self, found: Callable[[], T | None]) -> T:
        """Waits for a sign that the process is ready."""
        deadline = time.monotonic() + 60
        while self.child.poll() is None and time.monotonic() < deadline:
            if (sign := found()) is not None:
                return sign
            time.sleep(0.002)
        raise BenchError(f"{self.name} did not start:\n{self.log.read_text()[-2000:]}")

    def until_printed(self, pattern: str) -> str:
        """Waits for a line that matches, and gives the pattern's group."""
        return self.until(
            lambda: re.search(pattern, self.log.read_text(), re.MULTILINE)
        )[1]

    def until_listening(self, port: int) -> None:
        def accepts() -> bool | None:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0 or None

        self.until(accepts)

    def cpu_seconds(self) -> float:
        """User and system time of all its threads, ended ones included."""
        # What clock_getcpuclockid(3) returns; /proc counts only in hundredths of a second.
        return time.clock_gettime((~self.child.pid << 3) | 2)

    def memory_mb(self, peak: bool = False) -> float:
        """Resident memory, shared pages included."""
        field = "VmHWM:" if peak else "VmRSS:"
        status = Path(f"/proc/{self.child.pid}/status").read_text().split()
        return int(status[status.index(field) + 1]) * 1024 / 1e6

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.child.pid}/fd"))

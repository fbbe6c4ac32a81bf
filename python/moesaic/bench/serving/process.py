"""An engine in a process of its own, which has our plugin or has not, and writes to a log."""

import contextlib
import multiprocessing
import os
import re
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from moesaic.bench.serving.engines import ENGINES, LABELS, Engine, Start
from moesaic.integrations.core.settings import choice, switch_of

_ENVIRONMENT = {
    # The engine reports to nobody, and its processes talk over loopback.
    **{
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    },
    **{"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"},
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that seeded weights reach its loader.
}
_SUMMARY = re.compile(r"moesaic serves \d+ of \d+ .*(\n.*  (moesaic|vLLM|SGLang): \d.*)*")
_CLOSING_SECONDS = 20


class EngineProcess:
    """It runs functions one after another, and the first makes the engine that the others are given."""

    def __init__(self, name: str, has_plugin: bool, log: Path) -> None:
        self.label = f"{LABELS[name]} {'with' if has_plugin else 'without'} moesaic"
        self._name, self.has_plugin, self.log = name, has_plugin, log
        state = "0" if not has_plugin else "strict" if choice(name, "") == "strict" else "1"
        store = log.with_suffix(".store")  # SGLang's ranks would meet at a port that is open to all.
        self._connection, theirs = multiprocessing.Pipe()
        environment = _ENVIRONMENT | {
            switch_of(name): state,
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{store}",
        }
        self._process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, environment, log)
        )
        self._process.start()
        theirs.close()

    def start(self, start: Start) -> None:
        self._connection.send((ENGINES[self._name], start))

    def ask(self, function: Callable[[Engine, Any], Any], argument: Any = None) -> None:
        self._connection.send((function, argument))

    def answer(self, while_waiting: Callable[[], object] = lambda: None) -> Any:
        """To the oldest start or question that has had none."""
        while not self._connection.poll(1) and self._process.is_alive():
            while_waiting()
        failure, result = "Its process ended", None
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll():
                failure, result = self._connection.recv()
        if failure:
            raise RuntimeError(f"{self.label} failed. {failure.rstrip('.')}. Its output is in {self.log}.")
        return result

    def summary(self) -> list[str]:
        """What the plugin has logged of who serves each layer."""
        found = _SUMMARY.search(self.log.read_text(errors="replace"))
        return [line.rpartition("  ")[2] for line in found[0].splitlines()] if found else []

    def close(self) -> None:
        self._connection.close()
        try:
            self._process.join(_CLOSING_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        """With all that it has started, which would keep the GPU's memory."""
        assert self._process.pid is not None
        self._process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


def _serve(connection: Connection, environment: dict[str, str], log: Path) -> None:
    os.setsid()
    os.environ.update(environment)
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        new_engine, start = connection.recv()
        with contextlib.closing(new_engine(start)) as engine:
            connection.send((None, None))
            while True:
                function, argument = connection.recv()
                connection.send((None, function(engine, argument)))
    except EOFError:
        pass
    except BaseException as error:
        traceback.print_exc()
        connection.send((f"{type(error).__name__}: {error}", None))

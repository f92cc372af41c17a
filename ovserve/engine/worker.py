"""The worker process: load a backend, then take commands, step and report until the front ends."""

import faulthandler
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from msgspec import Struct

from ovserve.engine import channel
from ovserve.engine.backend import Backend, Outcome
from ovserve.engine.platform_calls import die_with, has_input
from ovserve.types import LoadError, RequestError

logger = logging.getLogger("ovserve.engine.worker")  # `__name__` is "__main__" here


class Front:
    """The worker's end of the channel."""

    def __init__(self) -> None:
        # Libraries print, so the channel moves off the standard streams before any is loaded.
        self._input = os.dup(0)
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._frames = channel.FrameReader()
        self._sending = threading.Lock()
        self._output.write(channel.GREETING)

    def receive(self, *, wait: bool) -> Iterator[Any]:
        """Every message sent so far; with `wait`, at least one."""
        while wait or self._frames.mid_frame or has_input(self._input):
            data = os.read(self._input, 1 << 16)
            if not data:
                leave()
            wait = False
            yield from self._frames.feed(data)

    def send(self, message: Struct) -> None:
        data = channel.frame(message)
        with self._sending:
            self._output.write(data)
            self._output.flush()


class LogForwarder(logging.Handler):
    def __init__(self, front: Front) -> None:
        super().__init__()
        self._front = front

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._front.send(channel.Log(record.name, record.levelno, self.format(record)))
        except Exception:
            self.handleError(record)


def leave() -> NoReturn:
    # Skips destructors, which can hang on a pipeline that has failed.
    os._exit(0)


def fail(front: Front, error: Exception, suspects: set[int]) -> NoReturn:
    if isinstance(error, LoadError):
        reason = str(error)
    else:
        logger.error("The engine failed", exc_info=error)
        reason = f"The engine failed with {type(error).__name__}: {error}"
    front.send(channel.Failure(reason, frozenset(suspects)))
    leave()


def load_backend(front: Front) -> Backend:
    try:
        (order,) = front.receive(wait=True)
        for name, level in order.log_levels.items():
            logging.getLogger(name).setLevel(level)
        backend: Backend = order.load()
    except Exception as error:
        fail(front, error, set())
    front.send(channel.Loaded(os.getpid()))
    return backend


def take_commands(front: Front, backend: Backend) -> list[Outcome]:
    """Returns the jobs that the backend refused."""
    refused: list[Outcome] = []
    for command in front.receive(wait=not backend.busy):
        try:
            if isinstance(command, channel.Submit):
                backend.submit(command.job_id, command.job)
            else:
                backend.cancel(command.job_id)
        except RequestError as error:
            refused.append((command.job_id, error))
        except Exception as error:
            fail(front, error, {command.job_id})
    return refused


def serve(front: Front, backend: Backend) -> NoReturn:
    while True:
        outcomes = take_commands(front, backend)
        # A step can take seconds, and a refusal need not wait for it.
        if backend.busy and not outcomes:
            try:
                outcomes = backend.step()
            except Exception as error:
                fail(front, error, backend.started())
        front.send(channel.Report(outcomes, backend.started(), backend.stats(), backend.busy))


def main() -> NoReturn:
    die_with(int(sys.argv[1]))
    front = Front()
    faulthandler.enable()
    logging.getLogger().addHandler(LogForwarder(front))
    logging.captureWarnings(True)
    serve(front, load_backend(front))


if __name__ == "__main__":
    main()

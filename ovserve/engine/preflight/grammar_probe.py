"""Try each new grammar in another process, since a bad one wedges or crashes a pipeline."""

import contextlib
import hashlib
import logging
import os
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import openvino_genai as genai

from ovserve.engine.preflight.grammar_trial import MARK, READY, Trial, Verdict, WeightlessModel
from ovserve.types import RequestError, Status

logger = logging.getLogger(__name__)

_REMEMBERED = 4096
# XGrammar keeps all that it has compiled, so the process is replaced now and then.
_TRIALS_PER_PROCESS = 100
_UNNOTICED_SECONDS = 0.05


class GrammarProbe:
    def __init__(
        self,
        model_path: Path,
        vocab_size: int,
        tokenizer: genai.Tokenizer,
        *,
        cpu_seconds: float = 10.0,
        memory_bytes: int = 2**30,
    ) -> None:
        """`tokenizer` is the pipeline's own, which holds its compiled grammars."""
        self._arguments = str(model_path), str(vocab_size), str(os.getpid())
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        self._bounds = cpu_seconds, memory_bytes
        self._faults: OrderedDict[bytes, str | None] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar-probe")
        self._process: subprocess.Popen[bytes] | None = None
        self._trials = 0
        self._compiler: WeightlessModel | None = None

    def fault(self, structural_tag: str) -> Future[str | None]:
        """Why the grammar cannot be used, or None if it can."""
        key = hashlib.sha256(structural_tag.encode(errors="replace")).digest()
        known: Future[str | None] = Future()
        try:
            known.set_result(self._faults[key])
        except KeyError:
            return self._thread.submit(self._examine, key, structural_tag)
        return known

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._stop()

    def _examine(self, key: bytes, structural_tag: str) -> str | None:
        if key not in self._faults:
            verdict = self._try(structural_tag)
            if not verdict.fault and verdict.compile_seconds > _UNNOTICED_SECONDS:
                # Left to the pipeline, this would happen inside a step, and hold up every stream.
                self._compiler = self._compiler or WeightlessModel(
                    self._tokenizer, self._vocab_size
                )
                self._compiler.generate(structural_tag, 1)
            self._faults[key] = verdict.fault
            if len(self._faults) > _REMEMBERED:
                self._faults.popitem(last=False)
        return self._faults[key]

    def _try(self, structural_tag: str) -> Verdict:
        try:
            trial = msgspec.json.encode(Trial(structural_tag, *self._bounds))
        except UnicodeError:
            return Verdict("it is not valid Unicode.")
        process = self._running_process()
        assert process.stdin
        self._trials += 1
        with contextlib.suppress(OSError):
            process.stdin.write(trial + b"\n")
            process.stdin.flush()
        answer = _next_message(process)
        crashed = Verdict("it crashes the grammar compiler.", last=True)
        verdict = msgspec.json.decode(answer, type=Verdict) if answer else crashed
        if verdict.last or self._trials >= _TRIALS_PER_PROCESS:
            self._stop()
        return verdict

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process and self._process.poll() is None:
            return self._process
        self._stop()
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "ovserve.engine.preflight.grammar_trial",
                    *self._arguments,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # XGrammar's warnings quote the grammar.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
            if _next_message(self._process) == READY:
                return self._process
        self._stop()
        logger.error("The process that tries grammars did not start")
        raise RequestError("The grammar could not be checked.", status=Status.UNAVAILABLE)

    def _stop(self) -> None:
        process, self._process, self._trials = self._process, None, 0
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


def _next_message(process: subprocess.Popen[bytes]) -> bytes:
    """Libraries print too, hence the mark. Empty if the process has ended."""
    assert process.stdout
    marked = (line.removeprefix(MARK).strip() for line in process.stdout if line.startswith(MARK))
    return next(marked, b"")

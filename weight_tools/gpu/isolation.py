"""Call a function in a process of its own, so that a crash or a hang becomes a finding."""

import faulthandler
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_GRACE_SECONDS = 5
_LOG_CHARACTERS = 6000


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: str | None = None
    log: str = ""  # what a process that failed printed, with its stack


def isolated(
    function: Callable[..., Any],
    *arguments: Any,
    seconds: int,
    variables: Mapping[str, str] | None = None,
) -> Outcome:
    """`function` has a global name, and its arguments and result can be written as JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        result, log = Path(scratch) / "result.json", Path(scratch) / "log"
        name = f"{function.__module__}:{function.__qualname__}"
        request = json.dumps([name, arguments, seconds, str(result)])
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(variables or {})}
        status = _run([sys.executable, "-P", "-m", __name__, request], environment, log, seconds)
        printed = log.read_text(errors="replace")
        if result.exists():
            value, failure = json.loads(result.read_text())
        elif status is None or "Timeout (" in printed:  # as faulthandler puts it
            value, failure = None, f"it did not finish in {seconds} s."
        elif status < 0:
            value, failure = None, f"the process died: {signal.strsignal(-status)}."
        else:
            value, failure = None, f"the process ended with status {status}."
    return Outcome(value, failure, _ends(printed) if failure else "")


def _run(command: list[str], environment: dict[str, str], log: Path, seconds: int) -> int | None:
    """The exit status, or None for a hang. Whatever the process started ends with it."""
    with log.open("wb") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
    try:
        return process.wait(seconds + _GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # A process that is stuck in a GPU's driver outlives even this.
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_GRACE_SECONDS)


def _ends(text: str) -> str:
    """A stack dump has its innermost call first, and a traceback has it last."""
    half = _LOG_CHARACTERS // 2
    return text if len(text) <= _LOG_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def _serve(name: str, arguments: list[Any], seconds: int, result: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    value = failure = None
    try:
        value = pkgutil.resolve_name(name)(*arguments)
    except Exception as error:
        traceback.print_exc()
        failure = f"{type(error).__name__}: {error}"
    Path(result).write_text(json.dumps([value, failure]))


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))

"""A step that fails, crashes or hangs comes back as a finding."""

import os
import subprocess

import psutil

from weight_tools.gpu import isolation
from weight_tools.gpu.isolation import Outcome, isolated


def test_a_value_comes_back_from_a_process_with_its_own_variables():
    assert isolated(os.getenv, "WORD", seconds=60, variables={"WORD": "$(é)"}) == Outcome("$(é)")


def test_an_exception_comes_back_with_its_traceback():
    outcome = isolated(int, "ten", seconds=60)
    assert outcome.failure.startswith("ValueError: invalid literal")
    assert "Traceback" in outcome.log


def test_a_crash_is_named():
    assert isolated(os.abort, seconds=60).failure == "the process died: Aborted."
    assert isolated(os._exit, 3, seconds=60).failure == "the process ended with status 3."


def test_a_hang_shows_where_and_leaves_no_process(tmp_path):
    command = ["sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(tmp_path / "pid")]
    outcome = isolated(subprocess.call, command, seconds=1)
    assert outcome.failure == "it did not finish in 1 s."
    assert "in wait" in outcome.log
    try:
        sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
        psutil.wait_procs([sleeper], timeout=1)
        assert sleeper.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_a_process_that_cannot_even_report_its_hang_is_ended(monkeypatch):
    monkeypatch.setattr(isolation, "_GRACE_SECONDS", 1)
    outcome = isolated(os.system, "kill -STOP $PPID", seconds=1)
    assert outcome.failure == "it did not finish in 1 s."

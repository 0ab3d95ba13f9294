import logging
import queue
import subprocess
import warnings

import pytest

from nvfp4_linear.messages import first_few
from weight_tools import terminal
from weight_tools.terminal import plain, plain_logging, progress, shell_command


def test_control_characters_are_spelled_out_and_letters_are_not():
    assert plain("模型 é [red]\x1b[2J\n\x9b\u202e") == r"模型 é [red]\x1b[2J\n\x9b\u202e"


@pytest.mark.parametrize("word", ["a b", "it's", "$(true);*", "模型", "tab\there\x1b[0mé"])
def test_a_shell_reads_a_command_back(word):
    command = shell_command("printf", "%s", word)
    assert command.isprintable()
    assert subprocess.check_output(["bash", "-c", command]) == word.encode()


def test_a_long_list_is_cut_short():
    assert first_few("abc") == "a, b, c"
    assert first_few("abcde") == "a, b, c and 2 more"


@pytest.mark.parametrize(("is_terminal", "lines"), [("0", 10), ("1", 1)])
def test_progress_goes_to_stderr(is_terminal, lines, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Working", 200) as advance:
        for _ in range(200):
            advance(1)
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.count("\n")) == ("", lines)
    assert "100%" in stderr


def test_a_log_gets_the_stage_the_layer_the_rate_and_the_time_left(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr(terminal, "monotonic", lambda: now[0])
    with progress("Quantizing", 100, "layer", done=50) as advance:  # resumed halfway
        now[0] = 900
        advance(10, "[b]layers.6\x1b")
    line = "Quantizing: 60%, [b]layers.6\\x1b, 90.0 s/layer, 1:00:00 left\n"
    assert capsys.readouterr().err == line


def test_a_log_is_not_silent_during_a_long_step(monkeypatch):
    lines = queue.SimpleQueue()
    monkeypatch.setattr(terminal, "LOG_SECONDS", 0.01)
    monkeypatch.setattr(terminal.Console, "out", lambda _, meter: lines.put(str(meter)))
    with progress("Quantizing", 100) as advance:
        advance(0, "layers.0")
        while lines.get(timeout=60) != "Quantizing: 0%, layers.0":
            pass


def test_what_other_libraries_log_is_plain_too(caplog):
    with plain_logging():
        logging.getLogger("other").warning("type %s", "\x1b]0;title\x07")
        shown = warnings.formatwarning("\x1b[2J", UserWarning, "file", 1)
    assert caplog.messages == [r"type \x1b]0;title\x07"]
    assert shown == "warning: \\x1b[2J\n"

import subprocess

import pytest

from weight_tools.terminal import first_few, plain, progress, shell_command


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


@pytest.mark.parametrize(("terminal", "lines"), [("0", 10), ("1", 1)])
def test_progress_goes_to_stderr(terminal, lines, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Working", 200) as advance:
        for _ in range(200):
            advance(1)
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.count("\n")) == ("", lines)
    assert "100%" in stderr

import os
import shlex
import subprocess
import sys
from importlib import metadata

import pytest
import typer

from weight_tools.cli import app
from weight_tools.rewrite import from_floats

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("arguments", [["--help"], ["quantize", "--help"], ["convert", "--help"]])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "weight_tools", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "NVFP4" in result.stdout
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("asked, spins", [({}, False), ({"OMP_WAIT_POLICY": "active"}, True)])
def test_waiting_threads_spin_only_if_asked_to(tmp_path, asked, spins):
    """OpenMP reads its settings when torch is imported, and can print them."""
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_DISPLAY_ENV": "verbose", **asked}
    command = [sys.executable, "-m", "weight_tools", "verify", tmp_path]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert "GOMP_SPINCOUNT" in printed
    assert ("GOMP_SPINCOUNT = '0'" not in printed) == spins


def test_the_version_is_the_installed_one(run):
    result = run("--version")
    assert (result.status, result.stdout) == (0, f"nvfp4-tl {metadata.version('nvfp4-tl')}\n")


def test_an_unknown_method_is_a_usage_error(run, source):
    result = run("quantize", source, "--method", "best")
    assert result.status == 2
    assert "'search', 'rtn'" in result.stderr


def test_a_bug_is_not_passed_off_as_the_users_mistake(run, source, monkeypatch):
    monkeypatch.setattr(from_floats, "make_plan", None)
    with pytest.raises(TypeError):
        run("quantize", source)


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_whole_sentences_and_examples_that_parse(run, name):
    text, _, examples = run(*name.split(), "--help").stdout.partition("Examples:")
    for command in [] if name else COMMANDS.values():
        assert command.help.partition("\n")[0] in " ".join(text.split())
    calls = [shlex.split(line)[1:] for line in examples.strip().splitlines()]
    assert {call[0] for call in calls} == ({name} if name else set(COMMANDS))
    for command, *arguments in calls:
        COMMANDS[command].make_context(command, arguments)

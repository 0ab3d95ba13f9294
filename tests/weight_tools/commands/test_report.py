"""`weight_tools report` keeps what each step found, whichever of them fail."""

import json

import pytest

from weight_tools.gpu import diagnosis, isolation, serving
from weight_tools.gpu.installation import Machine
from weight_tools.gpu.isolation import Outcome

GPU = diagnosis.Device("cuda:0", "RTX 5090", "sm_120a", 32 << 30)
TIMES = {"results": [], "speed_ups": {"nvfp4_tl": {"1": 3.25, "16": 2.5}}}


@pytest.fixture
def report(run, monkeypatch, tmp_path):
    def report(gpus, linears=None):
        found = diagnosis.Report(Machine.describe(""), "bfloat16", gpus, [], [])
        monkeypatch.setattr(diagnosis, "diagnose", lambda *_: found)
        monkeypatch.setattr(isolation, "isolated", lambda _, setting, seconds: linears[setting])
        monkeypatch.setattr(serving, "isolated", lambda *_, seconds: Outcome({"1 req": 100.0}))
        result = run("report", "-o", tmp_path / "report.json")
        return result, json.loads((tmp_path / "report.json").read_text())

    return report


def test_it_holds_the_checks_and_the_times(report):
    result, found = report([GPU], {"auto": Outcome(TIMES), "a16": Outcome(TIMES)})
    assert result.status == 0 and "3.25" in result.stdout
    assert found["doctor"]["gpus"][0]["arch"] == "sm_120a"
    assert found["linears_auto"] == found["linears_a16"] == TIMES
    assert list(found["serving"]["tokens_a_second"]) == [serving.STOCK, serving.FP8, "nvfp4_tl"]


def test_a_crash_is_reported_and_the_rest_still_runs(report):
    crash = Outcome(failure="the process died: Segmentation fault.", log="a stack")
    result, found = report([GPU], {"auto": crash, "a16": Outcome(TIMES)})
    assert result.status == 1 and crash.failure in result.stdout
    assert found["linears_auto"]["log"] == "a stack"
    assert found["linears_a16"] == TIMES and found["serving"]["tokens_a_second"]


def test_without_a_gpu_nothing_is_timed(report):
    result, found = report([])
    assert list(found) == ["doctor"] and "no GPU" in result.stdout


def test_a_file_that_is_there_stays(run, tmp_path):
    (tmp_path / "mine.json").write_text("mine")
    result = run("report", "-o", tmp_path / "mine.json")
    assert result.status == 1 and "expected a new file" in result.stderr
    assert (tmp_path / "mine.json").read_text() == "mine"

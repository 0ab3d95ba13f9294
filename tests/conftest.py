"""What all tests share: the marks for GPUs, the `device` fixture and repeatable randomness."""

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "nvidia(*majors): needs an NVIDIA GPU of these generations")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """`hopper` is short for `nvidia(9)`, and `nvidia` alone takes any from Ampere on."""
    is_nvidia = torch.version.cuda is not None and torch.cuda.is_available()
    major = torch.cuda.get_device_capability()[0] if is_nvidia else 0
    for item in items:
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.nvidia(9))
        for mark in item.iter_markers("nvidia"):
            if major < 8 or major not in (mark.args or [major]):
                kinds = " or ".join(f"{number}.x" for number in mark.args) or "8.0 or more"
                item.add_marker(pytest.mark.skip(f"needs an NVIDIA GPU of capability {kinds}"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request: pytest.FixtureRequest) -> str:
    """Runs a test on the reference backend, and again on the Hopper one."""
    return request.param


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)

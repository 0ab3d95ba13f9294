"""Look at the GPUs, then at TileLang, then at each backend."""

from dataclasses import dataclass

import psutil

from weight_tools.diagnosis import probes
from weight_tools.diagnosis.backends import Device, DeviceState, check_device
from weight_tools.diagnosis.installation import check_tilelang
from weight_tools.diagnosis.isolation import isolated
from weight_tools.diagnosis.machine import Machine
from weight_tools.diagnosis.problems import Problem

_SEE_THE_GPU = (
    "Install PyTorch's build for this GPU and a driver that is new enough for it, and check "
    "CUDA_VISIBLE_DEVICES and a container's access to the GPU."
)


@dataclass(frozen=True)
class Report:
    machine: Machine
    dtype: str
    gpus: list[Device]
    devices: list[DeviceState]  # one GPU of each kind, or else the CPU
    problems: list[Problem]


def diagnose(dtype: str, seconds: int) -> Report:
    listed = isolated(probes.list_gpus, seconds=seconds)
    gpus = [Device(**fields) for fields in listed.value or []]
    for_nvidia = any(gpu.arch.startswith("sm_") for gpu in gpus)
    cuda_home, tilelang_problem = check_tilelang(for_nvidia, seconds)
    machine = Machine.describe(cuda_home)

    problems = [tilelang_problem] if tilelang_problem else []
    if listed.failure:
        problems.append(Problem.of("Listing the GPUs", listed, _SEE_THE_GPU))
    elif machine.driver and not gpus:
        cause = f"it finds no GPU, though the driver {machine.driver} is loaded."
        problems.append(Problem("PyTorch", cause, _SEE_THE_GPU))

    devices = []
    for device in _one_of_each_kind(gpus) or [_cpu()]:
        state, failures = check_device(device, dtype, seconds, tilelang_problem is None)
        devices.append(state)
        problems += failures
    return Report(machine, dtype, gpus, devices, problems)


def _one_of_each_kind(gpus: list[Device]) -> list[Device]:
    kinds: dict[tuple[str, str], Device] = {}
    for gpu in gpus:
        kinds.setdefault((gpu.name, gpu.arch), gpu)
    return list(kinds.values())


def _cpu() -> Device:
    return Device("cpu", "no GPU", "cpu", psutil.virtual_memory().total)

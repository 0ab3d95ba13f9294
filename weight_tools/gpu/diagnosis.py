"""Look at the GPUs, then at TileLang, then run each backend's self-check at each setting."""

import sys
from dataclasses import dataclass

import psutil
import torch

from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.backends.choice import objection
from nvfp4_linear.precision import PRECISIONS
from weight_tools.gpu import probes
from weight_tools.gpu.installation import Machine, check_tilelang
from weight_tools.gpu.isolation import isolated
from weight_tools.gpu.problems import Problem

WORKS, FAILS, NOT_CHECKED = "works", "fails", "not checked"
_SEE_THE_GPU = (
    "Install PyTorch's build for this GPU and a driver that is new enough for it, and check "
    "CUDA_VISIBLE_DEVICES and a container's access to the GPU."
)


@dataclass(frozen=True)
class Device:
    device: str  # as PyTorch names it
    name: str
    arch: str
    memory_bytes: int


@dataclass(frozen=True)
class BackendState:
    objection: str | None  # why it is not for this device
    settings: dict[str, str]  # the outcome for each that it has


@dataclass(frozen=True)
class DeviceState:
    device: Device
    backends: dict[str, BackendState]
    chosen: dict[str, str]  # for each setting, the first backend that works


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
        state, failures = _check_device(device, dtype, seconds, tilelang_problem is None)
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


def _check_device(
    device: Device, dtype: str, seconds: int, has_tilelang: bool
) -> tuple[DeviceState, list[Problem]]:
    states, problems = {}, []
    for name, backend in BACKENDS.items():
        states[name] = BackendState(objection(backend, device.arch), {})
        for setting in PRECISIONS:
            if objection(backend, device.arch, setting):
                continue
            if not backend.kernel_specs(device.arch, getattr(torch, dtype), setting):
                outcome = WORKS
            elif not has_tilelang:
                outcome = NOT_CHECKED
            elif problem := _self_check(name, device, dtype, setting, seconds):
                problems.append(problem)
                outcome = FAILS
            else:
                outcome = WORKS
            states[name].settings[setting] = outcome
    chosen = {
        setting: next(name for name in states if states[name].settings.get(setting) == WORKS)
        for setting in PRECISIONS
    }
    return DeviceState(device, states, chosen), problems


def _self_check(
    backend: str, device: Device, dtype: str, setting: str, seconds: int
) -> Problem | None:
    subject = f"{backend} with {setting} activations in {dtype} on {device.device}"
    print(f"Checking {subject}", file=sys.stderr, flush=True)
    outcome = isolated(probes.self_check, backend, device.device, dtype, setting, seconds=seconds)
    return Problem.of(subject, outcome) if outcome.failure else None

"""Run each backend's self-check on a device, for every activation setting that it has."""

import sys
from dataclasses import dataclass

import torch

from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.backends.choice import objection
from nvfp4_linear.backends.registry import ACTIVATIONS
from weight_tools.diagnosis import probes
from weight_tools.diagnosis.isolation import isolated
from weight_tools.diagnosis.problems import Problem

WORKS, FAILS, NOT_CHECKED = "works", "fails", "not checked"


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


def check_device(
    device: Device, dtype: str, seconds: int, has_tilelang: bool
) -> tuple[DeviceState, list[Problem]]:
    states, problems = {}, []
    for name, backend in BACKENDS.items():
        states[name] = BackendState(objection(backend, device.arch), {})
        for setting in ACTIVATIONS:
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
        for setting in ACTIVATIONS
    }
    return DeviceState(device, states, chosen), problems


def _self_check(
    backend: str, device: Device, dtype: str, setting: str, seconds: int
) -> Problem | None:
    subject = f"{backend} with {setting} activations in {dtype} on {device.device}"
    print(f"Checking {subject}", file=sys.stderr, flush=True)
    outcome = isolated(probes.self_check, backend, device.device, dtype, setting, seconds=seconds)
    return Problem.of(subject, outcome) if outcome.failure else None

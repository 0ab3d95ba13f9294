"""How a family's programs become kernels."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from nvfp4_linear.backends.cuda import compiler, quantizer
from nvfp4_linear.backends.cuda.family import kernel_spec


def test_programs_are_traced_in_turn_and_compiled_side_by_side(monkeypatch):
    events, both_compile = [], threading.Barrier(2, timeout=60)

    def program(*_):
        events.append("start")
        time.sleep(0.05)  # lets the other thread in, if it can come
        events.append("end")

    monkeypatch.setattr(quantizer, "program", program)
    monkeypatch.setattr(compiler, "compile_for", lambda *_: both_compile.wait())
    spec = kernel_spec("cuda.quantizer", "sm_90a", torch.bfloat16)
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(spec.compile) for _ in range(2)]:
            future.result()
    assert events == ["start", "end"] * 2

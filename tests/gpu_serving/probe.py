"""Mixed into a server's worker, so that a test can ask what memory it holds."""

import psutil
import torch


class Probe:
    def memory_in_use(self):
        """In MiB. `reserved` is what torch has taken from the GPU, and `tensors` what it uses."""
        held = {
            "tensors": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
            "host": psutil.Process().memory_info().rss,
        }
        return {name: size / 2**20 for name, size in held.items()}

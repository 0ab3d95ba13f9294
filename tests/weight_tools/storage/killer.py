"""`python killer.py SOURCE OLD FOLDER`: replace a copy of OLD many times, killing each run.

Run N works in FOLDER/N, and gets SIGKILL just before its Nth change to the disk. Of the many writes
to the weights and the journal, only a seeded few count.
"""

import itertools
import os
import random
import shutil
import signal
import sys
from pathlib import Path

from weight_tools.rewrite.from_floats import quantize_checkpoint

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"}


def kill_at(number):
    count, chance = itertools.count(), random.Random(0)

    def hook(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write and str(arguments[0]).endswith((".safetensors", "journal")):
            is_write = chance.random() < 0.1
        if (is_write or event in CHANGES) and next(count) == number:
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(hook)


def main(source, old, folder):
    quantize_checkpoint(source, Path(folder), dry_run=True)  # so that no run has to import
    for number in itertools.count():
        output = Path(shutil.copytree(old, Path(folder, str(number), "out")))
        if (child := os.fork()) == 0:
            kill_at(number)
            quantize_checkpoint(source, output, overwrite=True)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])

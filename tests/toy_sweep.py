"""A sweep of quick jobs that log their starts, for processes that the fault tests kill."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from wmmd._plumbing.device import best_device
from wmmd._plumbing.storage import Result, identity, run_jobs, stored_result

COUNT = 12


@dataclass(frozen=True)
class Toy:
    number: int
    folder: Path

    @property
    def key(self):
        return identity("toy", self.number)

    def run(self, checkpoint):
        repeated = stored_result(self.folder, self.key) is not None
        with open(self.folder / "starts", "a") as log:
            log.write(f"{os.getpid()} {self.number} {'repeated' if repeated else 'new'}\n")
        time.sleep(0.2)
        return Result([{"square": self.number**2}], {"ballast": torch.full((5000,), self.number)})


@dataclass(frozen=True)
class Where:
    key: str

    def run(self, checkpoint):
        return Result([{"device": best_device()}])


def jobs(folder):
    return [Toy(number, folder) for number in range(COUNT)]


def main(folder, workers, scheduler=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    run_jobs(jobs(folder), folder, workers, scheduler)

"""A callback in a module of its own, so that the processes of a sweep's trials can import it."""

import os
import time

import pretrainer


class Signaller(pretrainer.Callback):
    """Sends a signal in the trial with seed 1, to its own process or to the process `target`."""

    def __init__(self, number, target=None):
        self.number, self.target = number, target

    def on_step(self, run, step, metrics):
        if run.config.train.seed == 1 and step == 2:
            os.kill(self.target or os.getpid(), self.number)
        if run.config.train.seed == 1 and self.target and step > 1:
            time.sleep(0.1)  # until the sweep has passed the signal on

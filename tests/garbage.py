"""Plants spikes in a run. The classes can be sent to other ranks."""

import pretrainer


class ScaledGradient(pretrainer.Callback):
    """Multiplies the gradient of some steps by 1,000."""

    def __init__(self, *steps):
        self.steps = steps

    def before_optimizer_step(self, run, step):
        for weight in run.parameters.values() if step in self.steps else ():
            if weight.grad is not None:
                weight.grad *= 1000

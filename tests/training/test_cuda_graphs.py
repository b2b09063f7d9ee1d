"""A step that is replayed from graphs gives the gradient of an ordinary step.

The stand-in for a CUDA graph records the CPU's operators, and repeats them on the same tensors.
"""

from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pretrainer.core.errors import UserError
from pretrainer.data.sampling.collate import collate
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import IGNORE
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.device import to_device
from pretrainer.parallel.mesh import Mesh
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.cuda_graph_checks import check_cuda_graphs
from pretrainer.training.step import cuda_graphs
from pretrainer.training.step.cuda_graphs import CudaGraphs, with_few_shapes

from simulated_gpu import Graph
from support import random_model, refused, train_args

CPU = torch.device("cpu")
LENGTH = 16


class Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **(kwargs or {}))
        self.graph.calls.append((op, args, kwargs or {}, result))
        return result


@pytest.fixture(autouse=True)
def captured(monkeypatch):
    """Give the CPU graphs, and list those that are captured."""
    graphs = []

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        graphs.append(graph)
        with Recorder(graph):
            yield

    for name, value in {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": tuple}.items():
        monkeypatch.setattr(torch.cpu, name, value, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(cuda_graphs, "gc", SimpleNamespace(collect=lambda: None))  # it is slow
    return graphs


def loss_sums(model, batch):
    (score,) = model(batch).values()
    return {"loss": score.loss, "acc": score.correct}


def make_batch(seed, rows=2, labelled=1.0, **fields):
    rng = np.random.default_rng(seed)
    examples = []
    for length in rng.integers(LENGTH - 3, LENGTH + 1, rows):
        inputs, labels = rng.integers(96, size=(2, length))
        labels[rng.permutation(length)[round(labelled * length) :]] = IGNORE
        example = {"inputs": inputs, "labels": labels}
        examples.append(example | {name: make(rng, length) for name, make in fields.items()})
    return collate(examples, {"inputs": LENGTH})


class Pair:
    """A model that is replayed from graphs, and a copy that is run in the ordinary way."""

    def __init__(self, model, loss=loss_sums):
        self.model, self.plain, self.loss = model.train(), deepcopy(model), loss
        objective = SimpleNamespace(loss=loss)
        self.graphs = CudaGraphs(ParallelModel(model, Mesh(CPU)), objective, "fp32")

    def check_step(self, batches, scale=1.0, seed=0):
        """Compare the sums and the gradients, and then change the weights as an optimizer would."""
        labels = sum(int((batch["labels"] != IGNORE).sum()) for batch in batches)
        counts = Counter(loss=labels, acc=labels, tokens=labels + seed)
        torch.manual_seed(seed)
        padded = [with_few_shapes(batch) for batch in batches]
        sums = self.graphs.accumulate(padded, counts, torch.tensor(scale))

        torch.manual_seed(seed)
        expected = dict.fromkeys(sums, 0.0)
        for batch in batches:
            values = self.loss(self.plain, to_device(batch, CPU))
            (scale * values["loss"] / labels).backward()
            expected = {name: expected[name] + x.detach() for name, x in values.items()}
        torch.testing.assert_close(sums, expected)
        for ours, theirs in zip(self.model.parameters(), self.plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5 * scale)
            if theirs.grad is not None:
                theirs.data -= 0.1 * theirs.grad / scale
                ours.data.copy_(theirs)
            ours.grad = theirs.grad = None


def test_replays_follow_the_batch_the_counts_the_loss_scale_the_seed_and_the_weights(captured):
    pair = Pair(random_model("gpt2", LENGTH, dropout=0.2))
    documents = {"documents": lambda rng, length: np.cumsum(rng.random(length) < 0.2)}
    for step, scale in enumerate([1.0, 64.0, 32.0]):
        batches = [make_batch([step, n], rows, **documents) for n, rows in enumerate([2, 2, 1])]
        # Dropout's masks depend on the shapes, so the ordinary step gets the same ones.
        pair.check_step([with_few_shapes(batch) for batch in batches], scale, seed=step)
        pair.model.eval()(to_device(make_batch(9, rows=3), CPU))  # a validation
        pair.model.train()
    assert len(captured) == 2


def test_any_number_of_labels_needs_one_of_three_graphs(captured):
    pair = Pair(random_model("bert", LENGTH, dropout=0.0))
    pair.check_step([make_batch(0, labelled=0.1), make_batch(1, labelled=0.2)])
    assert len(captured) == 1
    pair.check_step([make_batch(2, labelled=share / 10) for share in range(11)])
    assert len(captured) == 1 + 3


def test_the_bounds_on_documents_are_rounded_up():
    def rounded(count, length):
        batch = {"documents": np.zeros((2, 64)), "documents.limits": np.empty((count, length, 0))}
        return with_few_shapes(batch)["documents.limits"].shape

    assert rounded(5, 30) == rounded(32, 64) == (32, 64, 0)
    assert rounded(33, 30) == (64, 64, 0)


def test_shapes_beyond_the_limit_run_without_a_graph(captured, monkeypatch, capsys):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 1)
    pair = Pair(random_model("llama", LENGTH))
    for step in range(2):
        pair.check_step([make_batch(step, rows=2), make_batch(step, rows=3)])
    assert len(captured) == 1
    assert capsys.readouterr().err.count("only the first 1 shapes") == 1


def test_a_callback_may_freeze_move_or_hook_what_was_captured():
    pair = Pair(random_model("llama", LENGTH))
    changes = [
        lambda norm: None,
        lambda norm: norm.weight.requires_grad_(False),
        lambda norm: setattr(norm.weight, "data", norm.weight.data * 2),
        lambda norm: norm.register_forward_hook(lambda module, inputs, output: output * 3),
    ]
    for change in changes:
        for model in (pair.model, pair.plain):
            change(model.encoder.norm)
        pair.check_step([make_batch(0)])


def test_an_unused_parameter_gets_no_gradient():
    model = random_model("llama", LENGTH)
    model.unused = torch.nn.Parameter(torch.ones(3))
    pair = Pair(model)
    for step in range(2):
        pair.check_step([make_batch([step, n]) for n in range(2)], seed=step)
    assert model.unused.grad is None


def test_a_loss_that_reads_a_value_on_the_host_is_refused():
    def reads_a_value(model, batch):
        return {"loss": loss_sums(model, batch)["loss"] * batch["inputs"].max().item()}

    with pytest.raises(UserError, match=r"train\.cuda_graphs: .*not permitted.*Set it to false"):
        Pair(random_model("llama", LENGTH), reads_a_value).check_step([make_batch(0)])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("parallel.processes=2 parallel.shard=true", "needs the whole model"),
        ("parallel.processes=2 parallel.pipeline=2", "needs the whole model"),
        ("parallel.offload=true", "needs the whole model"),
        ("objective=clip", "has a `step` of its own"),
    ],
)
def test_a_run_that_cannot_be_captured_is_refused_before_its_data_is_read(keys, cause):
    args = train_args("missing.txt", "run", "train.cuda_graphs=true", *keys.split())
    assert cause in refused(*args)


def test_a_transformers_model_is_refused():
    config = load_config(None, ["data.train=books.txt", "out=run", "train.cuda_graphs=true"])
    with pytest.raises(UserError, match="falcon uses the transformers implementation"):
        check_cuda_graphs(config, ParallelDims(), SimpleNamespace(hf_model=True, family="falcon"))

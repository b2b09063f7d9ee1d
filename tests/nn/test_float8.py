"""Float8 layers against a reference that rounds and multiplies by hand, in fp64."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pretrainer.nn.config import Lora
from pretrainer.nn.float8 import convert_to_float8
from pretrainer.nn.linear import Linear
from pretrainer.nn.lora import attach_adapter

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])


def rounded(matrix, dtype, recipe):
    """Round to float8, with one scale, or with a power of two for each row."""
    largest = matrix.abs().max() if recipe == "tensorwise" else matrix.abs().amax(1, keepdim=True)
    scale = (torch.finfo(dtype).max / largest.double()).float()
    if recipe == "rowwise":
        scale = 2 ** scale.log2().floor()
    return (matrix * scale).to(dtype).double() / scale


def reference(inputs, weight, grad, recipe):
    """Return a layer's outputs, and the gradients of its inputs and its weight."""
    grad_dtype = E5M2 if recipe == "tensorwise" else E4M3

    def product(left, left_dtype, right):
        return (rounded(left, left_dtype, recipe) @ rounded(right, E4M3, recipe).T).float()

    return (
        product(inputs, E4M3, weight),
        product(grad, grad_dtype, weight.T),
        product(grad.T, grad_dtype, inputs.T),
    )


def converted(recipe, cls=Linear, bias=False, emulate=True):
    torch.manual_seed(0)
    layer = cls(32, 48, bias)
    convert_to_float8([layer], recipe, emulate)
    return layer


@each_recipe
@pytest.mark.parametrize("length", [16, 7])
@pytest.mark.parametrize("cls", [Linear, nn.Linear])
def test_all_three_matmuls_match_the_reference(cls, length, recipe):
    layer = converted(recipe, cls, bias=True)
    inputs, grad = torch.randn(3, length, 32, requires_grad=True), torch.randn(3, length, 48)
    outputs = layer(inputs)
    outputs.backward(grad)
    rows, weight = inputs.detach().flatten(0, 1), layer.weight.detach()
    expected = reference(rows, weight, grad.flatten(0, 1), recipe)
    actual = (outputs - layer.bias).flatten(0, 1), inputs.grad.flatten(0, 1), layer.weight.grad
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(layer.bias.grad, grad.sum((0, 1)))
    assert (actual[0] - rows @ weight.T).abs().max() > 0.01


class CudaRules(TorchDispatchMode):
    """Checks each float8 matmul against what CUDA's kernels require, and computes it in fp32."""

    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(cls.__name__ == "Float8TrainingTensor" for cls in types):
            return NotImplemented  # it comes back as operations on plain tensors
        if op is not torch.ops.aten._scaled_mm.default:
            return op(*args, **(kwargs or {}))
        left, right, left_scale, right_scale, _, _, dtype = args[:7]
        assert right.shape[0] % 16 == 0 and right.shape[1] % 16 == 0
        assert left.is_contiguous() and right.T.is_contiguous()
        assert left_scale.dtype == right_scale.dtype == torch.float32
        self.calls += 1
        with torch.autocast("cpu", enabled=False):
            return (left.float() @ right.float() * left_scale * right_scale).to(dtype)


@each_recipe
@pytest.mark.parametrize("rows", [0, 1, 21, 32])
def test_any_number_of_rows_suits_the_kernels_of_a_gpu(rows, recipe):
    layer = converted(recipe, emulate=False)
    inputs = torch.randn(1, rows, 32, requires_grad=True)
    with CudaRules() as rules:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = layer(inputs)
        outputs.backward(torch.ones_like(outputs))
    assert rules.calls == 3 and outputs.dtype == torch.bfloat16
    torch.testing.assert_close(outputs.float(), inputs @ layer.weight.T, atol=0.1, rtol=0)
    expected = inputs.sum((0, 1)).expand(48, -1)
    torch.testing.assert_close(layer.weight.grad, expected, atol=0.6, rtol=0.05)


@pytest.mark.parametrize("cls", [Linear, nn.Linear])
def test_an_adapter_and_a_hook_apply_once_and_evaluation_is_unchanged(cls):
    torch.manual_seed(0)
    plain = cls(32, 48, bias=False).requires_grad_(False)
    attach_adapter(plain, Lora.parse({"rank": 4}))
    nn.init.normal_(plain.lora_A), nn.init.normal_(plain.lora_B)
    plain.register_forward_hook(lambda _, __, outputs: outputs + 1)
    layer = copy.deepcopy(plain)
    convert_to_float8([layer], "tensorwise", emulate=True)
    inputs = torch.randn(16, 32)
    assert 0.001 < (layer(inputs) - plain(inputs)).abs().max() < 0.1
    assert torch.equal(layer.eval()(inputs), plain.eval()(inputs))

    layer.weight = nn.Parameter(layer.weight.bfloat16(), requires_grad=False)
    for module in (layer, plain):
        module.train()(inputs).sum().backward()
    assert layer.weight.grad is None
    torch.testing.assert_close(layer.lora_A.grad, plain.lora_A.grad)


def test_the_outputs_may_be_changed_in_place():
    layer = converted("tensorwise", nn.Linear)
    layer(torch.randn(2, 8, 32)).clamp_(max=-100).sum().backward()
    assert not layer.weight.grad.any()


@each_recipe
def test_an_overflow_in_fp16_reaches_the_gradient_so_that_the_step_is_skipped(recipe):
    layer = converted(recipe)
    with torch.autocast("cpu", torch.float16):
        outputs = layer(torch.randn(16, 32))
    grad = torch.ones_like(outputs)
    grad[3, 5] = torch.inf
    outputs.backward(grad)
    assert not layer.weight.grad.isfinite().all()


@pytest.mark.thorough
def test_importing_torchao_prints_nothing():
    code = "import pretrainer.core.console, transformers.modeling_utils, torchao.float8"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

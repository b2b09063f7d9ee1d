"""A second device, "gpu", whose tensors hold real numbers in the host's memory.

It is as strict as CUDA about mixing devices, and it notes every operation for which the host would
have to wait for a real GPU. Its CUDA graphs repeat the recorded operators on the recorded
tensors. It shows nothing of streams, NCCL, CUDA's kernels or speed.

It uses PyTorch's private interfaces and changes its process for good, so `install` it only in a
process of its own.
"""

import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
NAME = "gpu"
MEMORY = 8 * 2**30
# These operators sync with the host, since their result or its shape depends on a tensor's values.
READS_VALUES = {
    *(aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.is_nonzero, aten.allclose),
    aten.item,
}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPIES = {aten._to_copy, aten.copy_}
# The part of CUDA's autocast policy that these models use.
AUTOCAST_TO_HALF = ["linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d"]
AUTOCAST_TO_HALF += ["scaled_dot_product_attention"]
AUTOCAST_TO_FP32 = ["layer_norm", "nll_loss", "logsumexp"]

state = SimpleNamespace(in_step=False, steps=0, waits=Counter(), hooks=[], capturing=None)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"OnGpu({self.held!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


class Factories(TorchDispatchMode):
    """Catches the operations that create a tensor on the device and have no tensor argument."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (OnGpu, torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor first turns into its local tensors
        return dispatch(op, args, kwargs or {})


class Graph:
    """Like a CUDA graph, it runs no Python again, and keeps the numbers and tensors that it saw."""

    def __init__(self):
        self.calls = []

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            old, new = [], []
            map_tensors(old.append, result)
            map_tensors(new.append, op(*args, **kwargs))
            for recorded, values in zip(old, new, strict=True):
                if recorded.data_ptr() != values.data_ptr():
                    recorded.copy_(values)


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    state.capturing = graph
    try:
        yield
    finally:
        state.capturing = None


def note_wait(reason):
    if state.capturing:
        raise RuntimeError(f"{reason} is not permitted when the stream is capturing")
    if state.in_step:
        stack = traceback.extract_stack()
        if any(x.name == "_warmup_p2p" for x in stack):  # PyTorch's pipeline connects, just once
            return
        if reason == "synchronize" and any(x.name == "_capture_new_shapes" for x in stack):
            return  # once for each shape of batch
        frames = [x for x in stack if "/pretrainer/" in x.filename]
        state.waits[f"{reason} at {frames[-1].filename}:{frames[-1].lineno}"] += 1


def is_simulated(device):
    return device is not None and torch.device(device).type == NAME


def check_copy(op, args, kwargs):
    if op.overloadpacket is aten.copy_:
        source, to_gpu = args[1], isinstance(args[0], OnGpu)
        non_blocking = args[2] if len(args) > 2 else False
    else:
        source, to_gpu = args[0], is_simulated(kwargs.get("device") or args[0].device)
        non_blocking = kwargs.get("non_blocking")
    is_asynchronous = non_blocking and getattr(source, "pinned", False)
    if isinstance(source, OnGpu) and not to_gpu:
        note_wait("a copy to the host")
    elif to_gpu and not isinstance(source, OnGpu) and not is_asynchronous:
        note_wait("a blocking copy to the device")


def check_mixing(op, args, kwargs, tensors):
    on_host = [x for x in tensors if not isinstance(x, OnGpu) and x.ndim]
    if op.overloadpacket in INDEXING and isinstance(args[0], OnGpu):
        indexes = [x for x in (*args[1], *args[2:3]) if x is not None]  # and any values to put
        if any(x.dtype == torch.bool or not isinstance(x, OnGpu) for x in indexes):
            note_wait("an index that is boolean or on the host")
        on_host = [x for x in on_host if not any(x is index for index in indexes)]
    written_on_host = op._schema.is_mutable and torch.is_tensor(args[0]) and args[0].is_cpu
    if on_host or written_on_host:
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} on the device was given a generator of the CPU")
    repeats = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if op.overloadpacket in READS_VALUES or repeats:
        note_wait(str(op))


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    input_gate, forget, new, output_gate = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + input_gate.sigmoid() * new.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    inputs, hiddens = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, keep = ((inputs[n] + hiddens[n]).sigmoid() for n in (0, 1))
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return new + keep * (hidden - new), new


def convolution_backward(grad, inputs, weight, *rest):
    return aten.convolution_backward(grad, inputs, weight, [len(weight)], *rest)


def mm_to_fp32(left, right, out_dtype):
    return left.to(out_dtype) @ right.to(out_dtype)


def addmm_to_fp32(total, left, right, out_dtype, out):
    return out.copy_(total + mm_to_fp32(left, right, out_dtype))


ON_THE_HOST = {
    aten.mm.dtype: mm_to_fp32,
    aten.addmm.dtype_out: addmm_to_fp32,
    aten.convolution_overrideable.default: aten.convolution.default,
    aten.convolution_backward_overrideable.default: convolution_backward,
}


def map_tensors(function, value):
    """Map over an operator's arguments or results, several times faster than PyTorch's pytrees."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def dispatch(op, args, kwargs):
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return tensor.held if isinstance(tensor, OnGpu) else tensor

    host_args = map_tensors(unwrap, args)
    host_kwargs = {key: map_tensors(unwrap, value) for key, value in kwargs.items()}
    target = kwargs.get("device")
    if not is_simulated(target) and not any(isinstance(x, OnGpu) for x in tensors):
        return op(*args, **kwargs)
    for hook in state.hooks:
        hook(op, args, kwargs)
    if op.overloadpacket in COPIES:
        check_copy(op, args, kwargs)
    elif target is None:
        check_mixing(op, args, kwargs, tensors)
    if is_simulated(target):
        host_kwargs["device"] = torch.device("cpu")
    result = ON_THE_HOST.get(op, op)(*host_args, **host_kwargs)
    if state.capturing:
        state.capturing.calls.append((ON_THE_HOST.get(op, op), host_args, host_kwargs, result))
    if target is not None and not is_simulated(target):
        return result
    inputs_by_id = {id(x.held if isinstance(x, OnGpu) else x): x for x in tensors}

    def wrap(value):
        if id(value) not in inputs_by_id:
            return OnGpu(value)
        if (
            original := inputs_by_id[id(value)]
        ).shape != value.shape or original.stride() != value.stride():
            with torch._C._DisableTorchDispatch():  # an operation has changed its shape in place
                original.data = OnGpu(value)
        return original

    return map_tensors(wrap, result)


def autocast(name, to_half, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if to_half else torch.float32

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with torch.autocast(NAME, enabled=False):
        return getattr(aten, name)(*map_tensors(cast, args), **kwargs)


def pin_memory(tensor):
    for hook in state.hooks:
        hook("pin_memory", (tensor,), {})
    pinned = tensor.clone()
    pinned.pinned = True
    return pinned


def device_module():
    """What `torch.gpu` offers. Streams and events are the CPU's, which do nothing."""
    return SimpleNamespace(
        **{name: getattr(torch.cpu, name) for name in ("Event", "Stream", "stream")},
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=lambda: None,
        current_stream=torch.cpu.current_stream,
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        _is_in_bad_fork=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda values, device=None: torch.set_rng_state(values),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        max_memory_allocated=lambda: MEMORY // 2,
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )


class DdpThatUsesAllParameters(torch.nn.parallel.DistributedDataParallel):
    """To find unused parameters, DDP pins memory in C++, which aborts on a device in Python."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options | {"find_unused_parameters": False})

    def forward(self, loss):
        self.reducer.prepare_for_forward()  # this leaves out the regrouping of buckets, too
        self.reducer.prepare_for_backward([])
        return loss + sum(weight.flatten()[:0].sum() for weight in self.parameters())


def replace_everywhere(old, new):
    """Replace one of Pretrainer's functions in every module that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("pretrainer.") and vars(module).get(old.__name__) is old:
            setattr(module, old.__name__, new)


def install():
    """Register the device, and make it the one that `auto` picks."""
    import safetensors.torch
    from torch.distributed.fsdp._fully_shard import _fsdp_param
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from pretrainer.evaluation.load_objective import BATCH_TOKENS
    from pretrainer.parallel import device
    from pretrainer.training import trainer
    from pretrainer.training.planning import device_profile, scaling_rules
    from pretrainer.training.report import samples

    _setup_privateuseone_for_python_backend(NAME, device_module())
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device=) would pass unseen
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = pin_memory
    torch.accelerator.synchronize = lambda device=None: note_wait("synchronize")
    # These fused cells have no CPU kernel. In Python, autograd finds their gradients.
    state.library = torch.library.Library("aten", "IMPL")
    state.library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    state.library.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
    state.autocast = torch.library.Library("_", "IMPL")
    state.autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in AUTOCAST_TO_HALF + AUTOCAST_TO_FP32:
        cast = partial(autocast, name, name in AUTOCAST_TO_HALF)
        state.library.impl(name, cast, "AutocastPrivateUse1")
    # FSDP frees its all-gathered weights by resizing their storage, which these tensors lack.
    _fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda tensor: None
    torch.distributed.Backend.backend_capability["gloo"].append(NAME)
    torch.nn.parallel.DistributedDataParallel = DdpThatUsesAllParameters
    Factories().__enter__()

    pick, memory, save = device.pick_device, device.total_memory, safetensors.torch.save_file
    fields = {"name": "Simulated GPU", "precision": "bf16", "matmul": "torch"}
    measured = device_profile.DeviceProfile(**fields, flops={"fp32": 1e12, "bf16": 1e13})
    measure, device_name = device_profile.measure, device_profile.device_name
    replace_everywhere(pick, lambda x, key: torch.device(NAME) if x == "auto" else pick(x, key))
    replace_everywhere(memory, lambda x: MEMORY if is_simulated(x) else memory(x))
    replace_everywhere(measure, lambda x: measured if is_simulated(x) else measure(x))
    replace_everywhere(device_name, lambda x: measured.name if is_simulated(x) else device_name(x))
    for by_device in (scaling_rules.DEFAULT_MINUTES, BATCH_TOKENS):
        by_device[NAME] = by_device["cuda"]
    # safetensors reads a tensor's memory by its address.
    safetensors.torch.save_file = lambda tensors, *args, **options: save(
        {key: x.cpu() for key, x in tensors.items()}, *args, **options
    )

    for name in ("step_input", "train_step"):
        setattr(trainer.Trainer, name, watched(getattr(trainer.Trainer, name)))
    for name in ("SAMPLING", "GREEDY"):  # each of the report's tokens is slow here
        setattr(samples, name, getattr(samples, name).replace(max_new_tokens=3))


def watched(method):
    @wraps(method)
    def in_a_step(trainer, *args):
        state.in_step = is_simulated(trainer.model.device)
        if state.in_step and method.__name__ == "train_step":
            state.steps += 1
        try:
            return method(trainer, *args)
        finally:
            state.in_step = False

    return in_a_step

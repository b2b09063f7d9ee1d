"""Whatever PyTorch, NumPy and pickle write is equal after it is converted and read back."""

import argparse
import collections
import datetime
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pretrainer.pickles import data
from pretrainer.pickles.values import DTYPES

from pickled import (
    Inert,
    archive,
    assert_equal,
    converted,
    inspected,
    ops,
    saved,
    storage,
    unzipped,
    view,
    zipped,
)
from support import command, thorough

USUAL = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
USUAL += [torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble]


def noise(dtype, count, seed=0):
    octets = np.random.default_rng(seed).integers(0, 2 if dtype == torch.bool else 256, count * 16)
    return torch.tensor(octets[: count * dtype.itemsize], dtype=torch.uint8).view(dtype)


@st.composite
def tensors(draw):
    """Draw any view of a storage, including gaps, overlaps, repeats, empty tensors and scalars."""
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    strides, offset = [draw(st.integers(0, 9)) for _ in shape], draw(st.integers(0, 3))
    count = offset + 1 + sum(max(n - 1, 0) * x for n, x in zip(shape, strides, strict=True))
    base = noise(
        draw(st.sampled_from(USUAL)), count + draw(st.integers(0, 2)), draw(st.integers(0, 9))
    )
    tensor = base.as_strided(shape, strides, offset)
    return draw(st.sampled_from([tensor, tensor.clone(), [tensor, base, tensor]]))


NUMERIC = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.unsigned_integer_dtypes(),
    arrays.floating_dtypes(),
    arrays.complex_number_dtypes(),
)
ARRAYS = st.builds(
    lambda array, turn: turn(array),
    arrays.arrays(NUMERIC, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from([np.copy, np.transpose, lambda x: x.swapaxes(0, 1) if x.ndim > 1 else x]),
)
STRINGS = st.text(max_size=4) | st.sampled_from(["a", "a/b", "b", "0", "$tuple", "__metadata__"])
ATOMS = st.none() | st.booleans() | st.integers() | STRINGS | st.binary(max_size=4)
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.frozensets(ATOMS, max_size=2)
LEAVES = st.one_of(
    ATOMS,
    st.floats(),
    st.complex_numbers(),
    st.integers(-(2**300), 2**300),
    st.binary(max_size=4).map(bytearray),
    st.sets(KEYS, max_size=3),
    NUMERIC.flatmap(arrays.from_dtype),
    tensors(),
    ARRAYS,
)
OBJECTS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(STRINGS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
        inner.map(lambda x: [x, x]),
    ),
    max_leaves=10,
)


@pytest.mark.parametrize(
    ("stream", "protocol"),
    [
        (False, 2),
        (True, 5),
        *thorough((False, 3), (False, 4), (False, 5), (True, 2), (True, 3), (True, 4)),
    ],
)
@pytest.mark.integration
def test_random_objects_come_back_equal(stream, protocol):
    @seed(10 * protocol + stream)
    @settings(
        max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(OBJECTS)
    def check(value):
        assert_equal(converted(saved(value, stream, protocol))[0], value)

    check()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("stream", [False, True])
def test_every_dense_dtype_is_copied_bit_for_bit(stream):
    value = {name: noise(getattr(torch, name), 6).view(2, 3) for name in DTYPES}
    actual = converted(saved(value, stream))[0]
    for name, tensor in value.items():
        assert actual[name].dtype == tensor.dtype
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8))


@pytest.mark.parametrize("protocol", range(6))
def test_bare_pickles_of_every_protocol_convert(protocol):
    value = {"t": torch.arange(6.0)[2:], "a": np.eye(2), 3: ("é\n", b"\xff", -(2**70), 0.1, {True})}
    content = pickle.dumps(value, protocol)
    assert_equal(converted(content)[0], value)
    file = inspected(content)
    assert (file["format"], file["verdict"]) == ("pickle", "plain data")
    assert "torch.FloatStorage" in file["imports"]  # which only the nested stream names


def test_keys_are_paths_and_ties_are_recorded():
    weight = torch.randn(3, 2)
    value = {"a": {"w": weight}, "b": [0, weight.view(3, 2)], 7: argparse.Namespace(x=weight.T)}
    _, metadata, actual = converted(saved(value | {"n": np.ones(2)}))
    assert actual.keys() == {"a/w", "b/1", "7/x", "n"} and metadata["ties"] == {"b/1": "a/w"}
    assert_equal([actual["b/1"], actual["7/x"]], [weight, weight.T])
    assert converted(saved(weight))[2].keys() == {"tensor"}


def test_colliding_paths_lose_nothing_and_are_announced():
    value = {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, "\ud800": torch.ones(2)}
    assert_equal(converted(saved(value))[0], value)
    Path("file.pt").write_bytes(saved(value))
    assert "'a/b' cannot be a key, so one became 'a/b~1'" in command("convert", "file.pt", "o").err


def test_lazy_conjugation_and_negation_are_applied():
    base = torch.randn(3, 2, dtype=torch.cdouble)
    value = [
        base,
        base.conj(),
        base.clone().conj().imag,
        base.to(torch.cfloat).conj().T,
        base._neg_view(),
    ]
    assert_equal(converted(saved(value))[0], value)


def test_views_longer_than_a_chunk_convert(monkeypatch):
    monkeypatch.setattr(data, "CHUNK_BYTES", 64)
    base = torch.randn(30, 20, dtype=torch.cfloat)
    value = [base, base.T, base[3:], base[::2, 5:], base.conj(), base[0].expand(9, 20)]
    assert_equal(converted(saved(value))[0], value)
    assert_equal(converted(zipped(unzipped(saved(value)), zipfile.ZIP_DEFLATED))[0], value)


class Marked(torch.Tensor):
    pass


def test_parameters_attributes_and_subclasses_convert():
    plain, parameter = torch.ones(2), torch.nn.Parameter(torch.zeros(2))
    plain.extra, parameter.data_note = torch.arange(2), "kept"
    value = [plain, parameter, torch.ones(1).as_subclass(Marked), torch.ones(3).untyped_storage()]
    actual, metadata, stored = converted(saved(value))
    assert_equal([*actual[:2], stored["0/extra"]], [plain, parameter, plain.extra])
    kinds = [x.get("kind", "").rpartition(".")[2] for x in metadata["value"]]
    assert kinds == ["", "parameter", "Marked", "storage"]
    assert metadata["value"][1]["state"] == {"data_note": "kept"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_module_converts(stream):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    module[0].owner = [module]
    actual, _, stored = converted(saved(module, stream))
    assert actual.name == "torch.nn.modules.container.Sequential"
    assert actual.state["_modules"]["0"].state["owner"] == [{"$ref": ""}]
    names = {key.replace("_modules/", "").split("/")[::2][-1] for key in stored}
    assert len(stored) == len(module.state_dict()) and "running_var" in names
    assert_equal(stored["_modules/0/_parameters/weight"], module[0].weight)
    assert inspected(saved(module, stream))["verdict"] == "unknown classes, kept inert"


class AttributeDict(dict):
    pass


def test_a_lightning_checkpoint_converts():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    value = {
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "callbacks": {"ModelCheckpoint{'monitor': 'val/loss'}": {"best": torch.tensor(0.5)}},
    }
    options = AttributeDict(lr=0.1, dtype=torch.half, day=datetime.date(2020, 1, 2), path=Path("a"))
    actual, metadata, stored = converted(saved(value | {"hyper_parameters": options}), "last.ckpt")
    given = actual.pop("hyper_parameters").entries
    assert_equal(actual, value)
    assert {"state_dict/weight", "optimizer_states/0/state/1/exp_avg"} <= stored.keys()
    assert metadata["value"]["state_dict"]["$state"] == {"_metadata": {"": {"version": 1}}}
    assert given["dtype"] == {"$name": "torch.float16"}
    assert given["day"] == Inert("datetime.date", [b"\x07\xe4\x01\x02"])


def test_storages_from_a_gpu_or_a_big_endian_machine_convert():
    actual, metadata, _ = converted(archive(view(of=storage(device="cuda:3"))))
    assert actual.tolist() == [0, 1, 2, 3] and metadata["value"]["device"] == "cuda:3"
    swapped = {"data/0": np.arange(4, dtype=">f4").tobytes(), "byteorder": b"big"}
    for opcodes in (view(), view(0, (2,), (1,), storage(2, "ComplexFloat")), view(1, (2,), (2,))):
        content = archive(opcodes, **swapped)
        assert_equal(converted(content)[0], torch.load(io.BytesIO(content)))


def test_a_python_2_stream_with_a_view_of_a_storage_converts():
    part = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x04" + ops(("v", 1, 2)) + b"tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + part + b"K\x00K\x02\x85K\x01\x85tR"
    ordered_dict = b"ccollections\nOrderedDict\n]](S'caf\\xc3\\xa9'\n" + tensor + b"ea\x85R"
    pickles = [ops(0x1950A86A20F9469CFC6C), ops(1001), b"}", ordered_dict, ops(["0"])]
    content = b"".join(b"\x80\x02" + x + b"." for x in pickles) + (4).to_bytes(8, "little")
    content += np.arange(4, dtype="<f4").tobytes()
    expected = torch.load(io.BytesIO(content), weights_only=False)
    assert expected["café"].tolist() == [1, 2]
    assert_equal(converted(content)[0], expected)


def test_zip64_archives_convert(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    content = archive(view())
    assert b"PK\x06\x06" in content and converted(content)[0].tolist() == [0, 1, 2, 3]


def test_an_archive_without_checksums_is_unchecked_and_not_corrupt():
    torch.serialization.set_crc32_options(False)
    try:
        content = saved(torch.ones(3))
    finally:
        torch.serialization.set_crc32_options(True)
    assert inspected(content)["checksums"] == "absent"
    assert "its bytes are unchecked" in command("convert", "file.pt", "out").err
    assert inspected(saved(torch.ones(3)))["checksums"] == "verified"


def test_a_numpy_file_of_objects_and_strings_converts():
    np.save("objects.npy", np.array([{"a": np.arange(2)}, np.array(["x"])], dtype=object))
    actual, _, stored = converted(Path("objects.npy").read_bytes(), "objects.npy")
    first, second = actual.state[-1]
    assert first["a"].tolist() == [0, 1] and len(stored) == 1
    assert "x".encode("utf-32-le") in (*second.args, *(second.state or ()))

"""What a file's imports would do to someone who unpickled it.

Our own safety does not rest on this: no list of harmful names can be complete, which is why a file
with an unknown one is never called plain.
"""

import builtins
import sys

from pretrainer.pickles.allowlist import BUILDERS, is_plain
from pretrainer.pickles.tensors import LOADER
from pretrainer.pickles.values import Name
from pretrainer.pickles.vm import Ledger

VERDICTS = {
    "plain": "plain data",
    "unknown": "unknown classes, kept inert",
    "code": "would run code if unpickled",
    "unreadable": "unreadable",
}
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg", "cPickle": "pickle"}
_STANDARD = sys.stdlib_module_names | {"commands", "popen2", "urllib2", "httplib"}
# The standard library is known, so these are the only parts of it that are taken for data.
_DATA_MODULES = {
    *("array", "collections", "collections.abc", "datetime", "decimal", "enum", "fractions"),
    *("itertools", "math", "pathlib", "pathlib._local", "random", "re", "uuid", "zoneinfo"),
}
_DATA_NAMES = {
    *(f"builtins.{x}" for x, kind in vars(builtins).items() if isinstance(kind, type)),
    *(f"builtins.{x}" for x in ("long", "unicode", "xrange", "Ellipsis", "NotImplemented")),
    *(f"builtins.{x}" for x in ("abs", "len", "max", "min", "sum")),
    *(f"copyreg.{x}" for x in ("_reconstructor", "__newobj__", "__newobj_ex__")),
    *(f"typing.{x}" for x in ("Any", "Dict", "List", "Optional", "Tuple", "Union")),
    *("argparse.Namespace", "types.SimpleNamespace", "functools.partial", "logging.getLogger"),
    *("_io.BytesIO", "_io.StringIO", "time.struct_time"),
} - {"builtins.__loader__"}
_RUNNERS = (
    *("cloudpickle.", "dill.", "httpx.", "joblib.load", "numpy.f2py.", "numpy.load"),
    *("numpy.testing.", "pandas.read_pickle", "pip.", "requests.", "torch.hub.", "torch.jit.load"),
    *("torch.load", "torch.serialization.load", "torch.utils.collect_env.", "yaml.unsafe_load"),
    *("torch.utils.cpp_extension.", "torch.fx.graph_module.reduce_"),
)
_REACHED = {"builtins", "os", "pickle", "shutil", "subprocess", "sys", "importlib"}


def _runs_code(name: Name) -> bool:
    module, path = _PYTHON_2.get(name.module, name.module), name.attribute.split(".")
    if len(path) > 1 and any(x in _REACHED or x.startswith("__") for x in path):
        return True
    if module.partition(".")[0] not in _STANDARD:
        return str(name).startswith(_RUNNERS)
    return len(path) > 1 or not (module in _DATA_MODULES or f"{module}.{path[0]}" in _DATA_NAMES)


def _judge(name: Name, ledger: Ledger) -> str:
    if not is_plain(name):
        return "code" if _runs_code(name) else "unknown"
    # Stored as an attribute, say, the loader can be called with bytes that we have not parsed.
    if str(name) == LOADER and ledger.taken[name] > ledger.called[name]:
        return "code"
    unusual = ledger.called[name] and str(name) not in (*BUILDERS, "numpy.dtype")
    return "unknown" if unusual else "plain"


def judge(ledger: Ledger) -> dict[str, str]:
    """Return the verdict on each import, as the file spells it and as it uses it."""
    pairs = [(str(name), _judge(name, ledger)) for name in ledger.imports]
    return dict(sorted(pairs, key=lambda pair: (pair[0], list(VERDICTS).index(pair[1]))))

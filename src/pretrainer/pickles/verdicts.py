"""Classifying a file's imports by what they would do if someone unpickled the file.

This reader's safety does not depend on these verdicts. No list of harmful names can be complete, so
a file with an unknown import is never reported as plain data.
"""

import builtins
import sys

from pretrainer.pickles.allowlist import BUILDERS, is_allowed
from pretrainer.pickles.tensors import LOADER
from pretrainer.pickles.values import GlobalName
from pretrainer.pickles.vm import ImportTracker

VERDICTS = {
    "plain": "plain data",
    "unknown": "unknown classes, kept inert",
    "code": "would run code if unpickled",
    "unreadable": "unreadable",
}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "cPickle": "pickle"}
_STDLIB_MODULES = sys.stdlib_module_names | {"commands", "popen2", "urllib2", "httplib"}
# In the standard library, only these modules and names count as data. The rest counts as code.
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
_CODE_PREFIXES = (
    *("cloudpickle.", "dill.", "httpx.", "joblib.load", "numpy.f2py.", "numpy.load"),
    *("numpy.testing.", "pandas.read_pickle", "pip.", "requests.", "torch.hub.", "torch.jit.load"),
    *("torch.load", "torch.serialization.load", "torch.utils.collect_env.", "yaml.unsafe_load"),
    *("torch.utils.cpp_extension.", "torch.fx.graph_module.reduce_"),
)
_DANGEROUS_ATTRIBUTES = {"builtins", "os", "pickle", "shutil", "subprocess", "sys", "importlib"}


def _runs_code(name: GlobalName) -> bool:
    module, path = _PYTHON_2_MODULES.get(name.module, name.module), name.attribute.split(".")
    if len(path) > 1 and any(x in _DANGEROUS_ATTRIBUTES or x.startswith("__") for x in path):
        return True
    if module.partition(".")[0] not in _STDLIB_MODULES:
        return str(name).startswith(_CODE_PREFIXES)
    return len(path) > 1 or not (module in _DATA_MODULES or f"{module}.{path[0]}" in _DATA_NAMES)


def _judge_import(name: GlobalName, ledger: ImportTracker) -> str:
    if not is_allowed(name):
        return "code" if _runs_code(name) else "unknown"
    # If the loader is stored, say as an attribute, it can later be called on bytes not parsed here.
    if str(name) == LOADER and ledger.pushed[name] > ledger.called[name]:
        return "code"
    unusual = ledger.called[name] and str(name) not in (*BUILDERS, "numpy.dtype")
    return "unknown" if unusual else "plain"


def judge_imports(ledger: ImportTracker) -> dict[str, str]:
    """Map each import to its verdict, which depends on its name and on how the file uses it."""
    pairs = [(str(name), _judge_import(name, ledger)) for name in ledger.imports]
    return dict(sorted(pairs, key=lambda pair: (pair[0], list(VERDICTS).index(pair[1]))))

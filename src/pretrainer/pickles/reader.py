"""Reading a pickled file: a `torch.save` zip or legacy stream, a bare pickle, or a .npy file."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pretrainer.pickles import data, limits
from pretrainer.pickles.allowlist import Resolver, resolved
from pretrainer.pickles.archive import Archive, Entry
from pretrainer.pickles.byte_sources import Memory, Source, truncated_error
from pretrainer.pickles.cursor import Cursor
from pretrainer.pickles.limits import Budget, LimitExceeded, Unreadable, quoted
from pretrainer.pickles.sniff import (
    HEAD_BYTES,
    PACKED_FORMATS,
    PICKLE_FORMATS,
    UNPACK_ADVICE,
    npy_pickle_offset,
    sniff,
)
from pretrainer.pickles.tensors import LOADER, StorageLookup
from pretrainer.pickles.tree import Tree
from pretrainer.pickles.values import Extent, GlobalName, InertCall
from pretrainer.pickles.verdicts import judge_imports
from pretrainer.pickles.vm import ImportTracker, PickleMachine

STREAM_MAGIC, STREAM_VERSION = 0x1950A86A20F9469CFC6C, 1001
_MAX_OTHER_ENTRIES = 2_000  # zip entries that are opened only to check that they are not pickles


@dataclass
class PickleInfo:
    """The result of reading a pickled file. It has either a `tree` or an `error`."""

    format: str = "pickle"  # or zip, stream, npy, torchscript; `other` for a zip without a pickle
    imports: dict[str, str] = field(default_factory=dict)  # each with its key in VERDICTS
    complete: bool = False  # whether `imports` lists every global in the file
    error: str | None = None
    tree: Tree | None = None
    extents: list[Extent] = field(default_factory=list)  # a zip archive's entries, for verifying
    has_checksums: bool = False

    def imports_with(self, verdict: str) -> list[str]:
        return [name for name, given in self.imports.items() if given == verdict]


def _no_storages(key: str, size: int) -> tuple[Extent, bool]:
    raise Unreadable("its tensors' bytes are not in it", "Name the archive that it came from.")


def _is_int(value: Any, expected: int) -> bool:
    return isinstance(value, int) and value == expected


class _Reader:
    """Reads one file. All pickles in it, nested ones too, share the same budgets."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.ledger = ImportTracker(source.size)
        self.result = PickleInfo()
        limit = limits.MAX_GROWTH * source.size + limits.VALUE_ALLOWANCE
        self._copy_budget = Budget(limit, "its values would grow to over {:,} bytes")
        self._nested = False

    def _parse(self, cursor: Cursor) -> tuple[Any, list[InertCall]]:
        machine = PickleMachine(cursor, self.ledger)
        return machine.run(), machine.calls

    def _scan_imports(self, cursor: Cursor) -> None:
        """Parse as far as possible only to log the imports, before the file is rejected."""
        with suppress(Unreadable):
            while cursor.left:
                self._parse(cursor)

    def _parse_last(self, cursor: Cursor) -> tuple[Any, list[InertCall]]:
        parsed = self._parse(cursor)
        self._expect_end(cursor)
        return parsed

    def _expect_end(self, cursor: Cursor) -> None:
        if extra := cursor.left:
            self._scan_imports(cursor)
            raise Unreadable(
                f"{extra:,} bytes follow the end of its pickle", "Save one object to a file."
            )

    def _resolve(self, root: Any, calls: list[InertCall], storages: StorageLookup) -> Any:
        if not self._nested:  # only a nested stream could add to the imports now
            self.result.complete = not any(str(x) == LOADER for x in self.ledger.imports)
        Resolver(storages, self._copy_budget, self._load_nested).resolve_all(calls)
        return resolved(root)

    def _load_nested(self, content: bytes) -> Any:
        self._copy_budget.spend(len(content))
        if self._nested:
            self._scan_imports(Cursor(Memory(content)))
            raise Unreadable("it nests pickles more deeply than PyTorch does")
        self._nested = True
        root = self.read_bare(Cursor(Memory(content)))
        self._nested = False
        return root

    def read_bare(self, cursor: Cursor) -> Any:
        """Read a bare pickle, or the legacy `torch.save` stream whose first pickle it is."""
        first, calls = self._parse(cursor)
        if not _is_int(first, STREAM_MAGIC):
            self._expect_end(cursor)
            return self._resolve(first, calls, _no_storages)
        if not self._nested:
            self.result.format = "stream"
        version, _ = self._parse(cursor)
        self._parse(cursor)  # information on the system that saved the file
        root, calls = self._parse(cursor)
        keys, _ = self._parse(cursor)
        if not _is_int(version, STREAM_VERSION) or not isinstance(keys, list):
            raise Unreadable("it starts as a PyTorch stream, but does not go on as one")
        extents: dict[str, Extent] = {}

        def storage(key: str, size: int) -> tuple[Extent, bool]:
            extent = extents.setdefault(key, Extent(quoted(key), cursor.source, -1, size))
            if extent.size != size:
                raise Unreadable(f"it gives the storage {quoted(key)} two sizes")
            return extent, False

        root = self._resolve(root, calls, storage)
        self._locate_storages(cursor, keys, extents, calls)
        return root

    def _locate_storages(
        self, cursor: Cursor, keys: list[Any], extents: dict[str, Extent], calls: list[InertCall]
    ) -> None:
        """Set the offsets of a stream's storages, which follow in the order of `keys`.

        Each storage is preceded by its number of elements, in 8 bytes.
        """
        source = cursor.source
        at = cursor.position
        listed = len(keys) == len(extents) and all(isinstance(key, str) for key in keys)
        if not listed or set(keys) != extents.keys():
            raise Unreadable("the storages that it lists are not those that it uses")
        storages = (x.resolved for x in calls if x.callee is None)
        item_sizes = {x.extent: x.dtype.size for x in storages if not isinstance(x, GlobalName)}
        needed = at + sum(8 + extent.size for extent in extents.values())
        if needed > source.size:
            raise truncated_error(needed, source.size)
        for extent in map(extents.__getitem__, keys):
            count = extent.size // item_sizes[extent]
            if not source.remote and int.from_bytes(source.read(at, 8), "little") != count:
                raise Unreadable(f"its storage {extent.label} has another length than it states")
            extent.start = at + 8
            at = extent.start + extent.size
        self._expect_end(Cursor(source, at))

    def _load_entry(self, extent: Extent) -> Cursor:
        self._copy_budget.spend(extent.size)
        return Cursor(Memory(b"".join(data.read_extent(extent))))

    def _reject_pickles(self, archive: Archive, entries: list[Entry], fix: str) -> None:
        """Raise if an entry that PyTorch would not load may hold a pickle, and log its imports."""
        if len(entries) > _MAX_OTHER_ENTRIES:
            raise LimitExceeded(
                f"its zip archive has over {_MAX_OTHER_ENTRIES:,} entries of other kinds"
            )
        for extent in map(archive.extent, entries):
            head = data.read_head(extent, HEAD_BYTES)
            file_format = sniff(head, extent.size)
            if file_format in (*PICKLE_FORMATS, *PACKED_FORMATS):
                if file_format == "pickle":
                    self._scan_imports(Cursor(Memory(head)))
                raise Unreadable(f"its entry {extent.label} is a pickle, or may hold one", fix)

    def read_zip(self) -> Any:
        self.result.format = "zip"
        archive = Archive(self.source)
        root = next(iter(archive.entries)).partition(b"/")[0] + b"/"
        entries = {x.removeprefix(root): entry for x, entry in archive.entries.items()}
        if root + b"data.pkl" not in archive.entries:
            self._reject_pickles(archive, list(archive.entries.values()), UNPACK_ADVICE)
            self.result.format = "other"
            return None
        if not all(name.startswith(root) for name in archive.entries):
            raise Unreadable("its zip archive has entries outside its one folder", UNPACK_ADVICE)
        limit = limits.MAX_GROWTH * self.source.size + limits.TENSOR_ALLOWANCE
        if sum(entry.size for entry in entries.values()) > limit:
            raise LimitExceeded(f"it would unpack to over {limit:,} bytes")
        parsed = self._parse_last(self._load_entry(archive.extent(entries.pop(b"data.pkl"))))
        if b"constants.pkl" in entries:
            self.result.format = "torchscript"
            raise Unreadable(
                "it is a TorchScript program, not a checkpoint", "Save its `state_dict()` instead."
            )
        return self._resolve_zip(archive, entries, *parsed)

    def _resolve_zip(
        self, archive: Archive, entries: dict[bytes, Entry], root: Any, calls: list[InertCall]
    ) -> Any:
        """Resolve an archive's main pickle against its storages, and check the other entries."""
        order = b"little"
        extents = {}
        if b"byteorder" in entries:
            order = self._load_entry(archive.extent(entries[b"byteorder"])).source.read_up_to(0, 8)
        if order not in (b"little", b"big"):
            raise Unreadable(f"it has the unknown byte order {quoted(order)}")

        def storage(key: str, size: int) -> tuple[Extent, bool]:
            name = b"data/" + key.encode(errors="surrogatepass")
            if name not in entries:
                raise Unreadable(f"its storage {quoted(key)} is missing")
            if entries[name].size != size:
                actual = entries[name].size
                raise Unreadable(f"its storage {quoted(key)} has {actual:,} bytes, not {size:,}")
            if name not in extents:
                extents[name] = archive.extent(entries[name], locate=not self.source.remote)
            return extents[name], order == b"big"

        root = self._resolve(root, calls, storage)
        rest = [entry for name, entry in entries.items() if name not in extents]
        self.result.complete = False
        self._reject_pickles(archive, rest, "torch.save writes none; save it again.")
        self.result.has_checksums = archive.has_checksums
        if not self.source.remote:
            self.result.extents = [*extents.values(), *map(archive.extent, rest)]
        return root


def read_pickle(source: Source, head: bytes) -> PickleInfo:
    """Read a file that starts with `head`, and that `sniff` has put in PICKLE_FORMATS.

    An unreadable file does not raise. The result has the error, and the imports that were seen
    before it.
    """
    reader = _Reader(source)
    start = npy_pickle_offset(head) or 0
    result = reader.result
    result.format = "npy" if start else "pickle"
    try:
        if start > source.size:
            raise truncated_error(start, source.size)
        is_zip = sniff(head, source.size) == "zip"
        root = reader.read_zip() if is_zip else reader.read_bare(Cursor(source, start))
        result.complete = True
        result.tree = Tree(root, source.size)
    except Unreadable as error:
        result.error = str(error)
    result.imports = judge_imports(reader.ledger)
    if result.error and any(name.startswith("joblib.") for name in result.imports):
        result.error = (
            "it is in joblib's format, with arrays between its opcodes. Save it with pickle."
        )
    return result

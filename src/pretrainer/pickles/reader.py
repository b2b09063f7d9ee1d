"""Reading a pickled file: PyTorch's zip and stream containers, a bare pickle, or NumPy's."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pretrainer.pickles import data, limits
from pretrainer.pickles.allowlist import Interpreter, meaning
from pretrainer.pickles.archive import Archive, Entry
from pretrainer.pickles.byte_sources import Memory, Source, cut_short
from pretrainer.pickles.cursor import Cursor
from pretrainer.pickles.limits import Budget, PastLimit, Unreadable, quoted
from pretrainer.pickles.sniff import HEAD, PACKED, PICKLES, UNPACK, npy_header, sniff
from pretrainer.pickles.tensors import LOADER, Storages
from pretrainer.pickles.tree import Tree
from pretrainer.pickles.values import Extent, Name, Record
from pretrainer.pickles.verdicts import judge
from pretrainer.pickles.vm import Ledger, Machine

STREAM_MAGIC, STREAM_VERSION = 0x1950A86A20F9469CFC6C, 1001
_MAX_STRANGERS = 2_000  # entries that are opened only to see whether they are pickles


@dataclass
class Pickled:
    """What was learnt of a file. There is a `tree` unless there is an `error`."""

    format: str = "pickle"  # or zip, stream, npy, torchscript; `other` for a zip without a pickle
    imports: dict[str, str] = field(default_factory=dict)  # each with its key of VERDICTS
    complete: bool = False  # whether `imports` has all of them
    error: str | None = None
    tree: Tree | None = None
    extents: list[Extent] = field(default_factory=list)  # all that an archive holds
    has_checksums: bool = False

    def named(self, verdict: str) -> list[str]:
        return [name for name, found in self.imports.items() if found == verdict]


def _no_storages(key: str, size: int) -> tuple[Extent, bool]:
    raise Unreadable("its tensors' bytes are not in it", "Name the archive that it came from.")


def _is_int(value: Any, expected: int) -> bool:
    return isinstance(value, int) and value == expected


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.ledger, self.result = source, Ledger(source.size), Pickled()
        room = limits.GROWTH * source.size + limits.VALUE_ALLOWANCE
        self._copies = Budget(room, "its values would grow to over {:,} bytes")
        self._nested = False

    def _parse(self, cursor: Cursor) -> tuple[Any, list[Record]]:
        machine = Machine(cursor, self.ledger)
        return machine.run(), machine.records

    def _note_imports(self, cursor: Cursor) -> None:
        with suppress(Unreadable):
            while cursor.left:
                self._parse(cursor)

    def _parse_last(self, cursor: Cursor) -> tuple[Any, list[Record]]:
        parsed = self._parse(cursor)
        self._expect_end(cursor)
        return parsed

    def _expect_end(self, cursor: Cursor) -> None:
        if extra := cursor.left:
            self._note_imports(cursor)
            raise Unreadable(
                f"{extra:,} bytes follow the end of its pickle", "Save one object to a file."
            )

    def _interpret(self, root: Any, records: list[Record], storages: Storages) -> Any:
        if not self._nested:  # only a nested stream could add to the imports now
            self.result.complete = not any(str(x) == LOADER for x in self.ledger.imports)
        Interpreter(storages, self._copies, self._load_nested).interpret(records)
        return meaning(root)

    def _load_nested(self, content: bytes) -> Any:
        self._copies.spend(len(content))
        if self._nested:
            self._note_imports(Cursor(Memory(content)))
            raise Unreadable("it nests pickles more deeply than PyTorch does")
        self._nested = True
        root, self._nested = self.unwrapped(Cursor(Memory(content))), False
        return root

    def unwrapped(self, cursor: Cursor) -> Any:
        """Read a bare pickle, or the stream that it opens."""
        first, records = self._parse(cursor)
        if not _is_int(first, STREAM_MAGIC):
            self._expect_end(cursor)
            return self._interpret(first, records, _no_storages)
        if not self._nested:
            self.result.format = "stream"
        (version, _), _, (root, records), (keys, _) = (self._parse(cursor) for _ in range(4))
        if not _is_int(version, STREAM_VERSION) or not isinstance(keys, list):
            raise Unreadable("it starts as a PyTorch stream, but does not go on as one")
        extents: dict[str, Extent] = {}

        def storage(key: str, size: int) -> tuple[Extent, bool]:
            extent = extents.setdefault(key, Extent(quoted(key), cursor.source, -1, size))
            if extent.size != size:
                raise Unreadable(f"it gives the storage {quoted(key)} two sizes")
            return extent, False

        root = self._interpret(root, records, storage)
        self._place(cursor, keys, extents, records)
        return root

    def _place(
        self, cursor: Cursor, keys: list[Any], extents: dict[str, Extent], records: list[Record]
    ) -> None:
        """In a stream the storages follow in the order of `keys`, each after its length."""
        source, at = cursor.source, cursor.position
        listed = len(keys) == len(extents) and all(isinstance(key, str) for key in keys)
        if not listed or set(keys) != extents.keys():
            raise Unreadable("the storages that it lists are not those that it uses")
        stored = (x.meaning for x in records if x.callee is None)
        widths = {x.extent: x.dtype.size for x in stored if not isinstance(x, Name)}
        needed = at + sum(8 + extent.size for extent in extents.values())
        if needed > source.size:
            raise cut_short(needed, source.size)
        for extent in map(extents.__getitem__, keys):
            count = extent.size // widths[extent]
            if not source.remote and int.from_bytes(source.read(at, 8), "little") != count:
                raise Unreadable(f"its storage {extent.label} has another length than it states")
            extent.start, at = at + 8, at + 8 + extent.size
        self._expect_end(Cursor(source, at))

    def _cursor(self, extent: Extent) -> Cursor:
        self._copies.spend(extent.size)
        return Cursor(Memory(b"".join(data.whole(extent))))

    def _refuse_pickles(self, archive: Archive, entries: list[Entry], fix: str) -> None:
        """Refuse a pickle among entries that PyTorch would not load, once its imports are noted."""
        if len(entries) > _MAX_STRANGERS:
            raise PastLimit(f"its zip archive has over {_MAX_STRANGERS:,} entries of other kinds")
        for extent in map(archive.extent, entries):
            head = data.head(extent, HEAD)
            if (kind := sniff(head, extent.size)) in (*PICKLES, *PACKED):
                if kind == "pickle":
                    self._note_imports(Cursor(Memory(head)))
                raise Unreadable(f"its entry {extent.label} is a pickle, or may hold one", fix)

    def zipped(self) -> Any:
        self.result.format = "zip"
        archive = Archive(self.source)
        root = next(iter(archive.entries)).partition(b"/")[0] + b"/"
        entries = {x.removeprefix(root): entry for x, entry in archive.entries.items()}
        if root + b"data.pkl" not in archive.entries:
            self._refuse_pickles(archive, list(archive.entries.values()), UNPACK)
            self.result.format = "other"
            return None
        if not all(name.startswith(root) for name in archive.entries):
            raise Unreadable("its zip archive has entries outside its one folder", UNPACK)
        room = limits.GROWTH * self.source.size + limits.TENSOR_ALLOWANCE
        if sum(entry.size for entry in entries.values()) > room:
            raise PastLimit(f"it would unpack to over {room:,} bytes")
        parsed = self._parse_last(self._cursor(archive.extent(entries.pop(b"data.pkl"))))
        if b"constants.pkl" in entries:
            self.result.format = "torchscript"
            raise Unreadable(
                "it is a TorchScript program, not a checkpoint", "Save its `state_dict()` instead."
            )
        return self._with_storages(archive, entries, *parsed)

    def _with_storages(
        self, archive: Archive, entries: dict[bytes, Entry], root: Any, records: list[Record]
    ) -> Any:
        order, extents = b"little", {}
        if b"byteorder" in entries:
            order = self._cursor(archive.extent(entries[b"byteorder"])).source.upto(0, 8)
        if order not in (b"little", b"big"):
            raise Unreadable(f"it has the unknown byte order {quoted(order)}")

        def storage(key: str, size: int) -> tuple[Extent, bool]:
            name = b"data/" + key.encode(errors="surrogatepass")
            if name not in entries:
                raise Unreadable(f"its storage {quoted(key)} is missing")
            if entries[name].size != size:
                found = entries[name].size
                raise Unreadable(f"its storage {quoted(key)} has {found:,} bytes, not {size:,}")
            if name not in extents:
                extents[name] = archive.extent(entries[name], located=not self.source.remote)
            return extents[name], order == b"big"

        root = self._interpret(root, records, storage)
        rest = [entry for name, entry in entries.items() if name not in extents]
        self.result.complete = False
        self._refuse_pickles(archive, rest, "torch.save writes none; save it again.")
        self.result.has_checksums = archive.has_checksums
        if not self.source.remote:
            self.result.extents = [*extents.values(), *map(archive.extent, rest)]
        return root


def read_pickled(source: Source, head: bytes) -> Pickled:
    """Read a file that starts with `head`, and that `sniff` takes for one of PICKLES."""
    reader, start = _Reader(source), npy_header(head) or 0
    result = reader.result
    result.format = "npy" if start else "pickle"
    try:
        if start > source.size:
            raise cut_short(start, source.size)
        zipped = sniff(head, source.size) == "zip"
        root = reader.zipped() if zipped else reader.unwrapped(Cursor(source, start))
        result.complete = True
        result.tree = Tree(root, source.size)
    except Unreadable as error:
        result.error = str(error)
    result.imports = judge(reader.ledger)
    if result.error and any(name.startswith("joblib.") for name in result.imports):
        result.error = (
            "it is in joblib's format, with arrays between its opcodes. Save it with pickle."
        )
    return result

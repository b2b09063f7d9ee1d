"""What a file's name says about the way that `curate` reads it."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from pretrainer.data.io.formats import FORMAT_BY_EXTENSION, File, extension_of, is_markup_or_code

# A "whole" file is one document with its text unchanged. "records" are read as `train` reads them.
Kind = Literal["warc", "html", "pdf", "docx", "notebook", "whole", "records"]

_KIND_BY_EXTENSION: dict[str, Kind] = {
    ".warc": "warc",
    ".wet": "warc",
    ".pdf": "pdf",
    ".docx": "docx",
    ".ipynb": "notebook",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
}
_PROJECT_FILES = re.compile(
    r"(readme|licen[cs]e|copying|notice|authors|contributors|changelog|changes)([-_][\w-]+)?(\.txt)?"
    r"|(gnu)?makefile(\.(am|in))?|(docker|container)file(\.\w+)?"
    r"|(gem|rake|just|proc|vagrant|jenkins|pip)file|go\.mod|meson\.build|manifest\.in"
    r"|([\w-]+[-_])?(requirements|constraints)([-_.](dev|test|tests|docs|ci|prod|lock))?\.txt"
    r"|robots\.txt|(package(-lock)?|composer|[tj]sconfig(\.\w+)?)\.json"
)
# These have any suffix, as in `README.Debian.gz`. In lower case, `news` may well be a corpus.
_PACKAGE_NOTES = re.compile(
    r"((?i:readme|changelog|copyright)|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGES|NEWS|TODO|INSTALL"
    r"|FAQ|THANKS|HISTORY|CONTRIBUTING)(\..*)?"
)
_SECRET_FILES = re.compile(
    r"\.env(\..*)?|.*\.(env|pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|tfvars|tfstate(\.backup)?)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|[._]netrc|\.(npmrc|pypirc|pgpass|htpasswd|git-credentials)"
    r"|(credentials|secrets?)(\.\w+)?\.(json|ya?ml|toml|ini|cfg|conf|properties)|credentials"
    r"|client_secret.*\.json|kubeconfig"
)
# In a source tree, a file of any other extension is read, and its content shows whether it is text.
_NOT_SOURCE = """7z a aac ai avi avif bin bmp class ckpt db dll dmg doc dylib eot epub exe flac gif
gguf h5 ico idx jar jpeg jpg lib log m4a map mkv mo mov mp3 mp4 npy npz o obj odt ogg onnx otf
pickle pkl png ppt pptx psd pt pth pyc pyd rar rtf safetensors so sqlite svg tar tgz tif tiff ttf
wasm wat wav webm webp whl woff woff2 xls zip"""
_NOT_SOURCE_EXTENSIONS = frozenset(f".{name}" for name in _NOT_SOURCE.split())
_PROSE_EXTENSIONS = (".md", ".markdown", ".rst", ".adoc", ".tex", ".xml", ".svg")


@dataclass
class SourceFile(File):
    """A file among source code. It is one document, unless it is JSON that holds records."""


def _base_name(path: str) -> str:
    return os.path.basename(path).lower()


def kind_by_name(path: str) -> Kind | None:
    """Return the kind of file that a name shows, or None for an unknown extension."""
    extension = extension_of(path)
    if kind := _KIND_BY_EXTENSION.get(extension):
        return kind
    if is_markup_or_code(path) or _PROJECT_FILES.fullmatch(_base_name(path)):
        return "whole"
    if extension in FORMAT_BY_EXTENSION:
        return "records"
    is_package_note = _PACKAGE_NOTES.fullmatch(os.path.basename(path))
    return "whole" if is_package_note and not is_never_source(path) else None


def is_archive(path: str) -> bool:
    return extension_of(path) in (".zip", ".tar", ".tgz", ".7z", ".rar")


def is_code(path: str) -> bool:
    extension = extension_of(path)
    is_prose = extension in _PROSE_EXTENSIONS or extension in _KIND_BY_EXTENSION
    return not is_prose and is_markup_or_code(path)


def is_secret(path: str) -> bool:
    return bool(_SECRET_FILES.fullmatch(_base_name(path)))


def is_never_source(path: str) -> bool:
    return extension_of(path) in _NOT_SOURCE_EXTENSIONS

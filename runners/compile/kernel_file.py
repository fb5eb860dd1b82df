"""A compiled kernel on disk: its name, and the checksum that ends it. No compiler is needed."""

import hashlib
import importlib.util
import platform
import re
from functools import cache
from pathlib import Path

from autotune_model.runners.compile.kernel_spec import KernelSpec

FORMAT_VERSION = 1
ENTRY_POINT = "kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_IMPORT = re.compile(r"^ *(?:from|import) [^(\n]*(?:\([^)]*)?", re.MULTILINE)


@cache
def file_name(spec: KernelSpec) -> str:
    """Differs whenever the machine code could, so a stale file is never found."""
    identity = (FORMAT_VERSION, platform.machine(), spec, source_hash(spec.module))
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    return f"{spec.module.rpartition('.')[2]}-{spec.arch}-{digest[:20]}.so"


def with_checksum(library: bytes) -> bytes:
    """The loader ignores trailing bytes, but crashes the process on a half-copied library."""
    return library + hashlib.sha256(library).digest()


def is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content == with_checksum(content[:-_CHECKSUM_BYTES])


@cache
def source_hash(module: str) -> str:
    """Of a module and the siblings that it imports."""
    found = importlib.util.find_spec(module)
    if found is None or found.origin is None:
        raise ModuleNotFoundError(f"No kernel module named {module!r}", name=module)
    siblings = {path.stem: path for path in Path(found.origin).parent.glob("*.py")}
    sources: dict[str, str] = {}
    waiting = {module.rpartition(".")[2]}
    while waiting:
        name = waiting.pop()
        sources[name] = siblings[name].read_text(encoding="utf-8")
        # Parsing would take a tenth of a second in every process. A word too many does no harm.
        words = re.findall(r"\w+", " ".join(_IMPORT.findall(sources[name])))
        waiting |= (siblings.keys() & words) - sources.keys()
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]

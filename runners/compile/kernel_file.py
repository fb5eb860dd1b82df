"""A compiled kernel on disk: its name, and the checksum that ends it. No compiler is needed."""

import ast
import hashlib
import importlib.util
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from autotune_model.runners.compile.kernel_spec import KernelSpec

FORMAT_VERSION = 1
ENTRY_POINT = "kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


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
    """Of a module and the siblings that it imports, blind to comments, docstrings and layout."""
    hashes: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in hashes:
            hashes[name], siblings = _read_module(name)
            waiting += siblings
    return hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()[:12]


@cache
def _read_module(module: str) -> tuple[str, tuple[str, ...]]:
    found = importlib.util.find_spec(module)
    if found is None or found.origin is None:
        raise ModuleNotFoundError(f"No kernel module named {module!r}", name=module)
    path = Path(found.origin)
    tree = ast.parse(path.read_bytes())
    package = module.rpartition(".")[0]
    siblings = tuple(
        name
        for name in _imported_names(tree, package)
        if name.rpartition(".")[0] == package
        and path.with_name(f"{name.rpartition('.')[2]}.py").exists()
    )
    return hashlib.sha256(_canonical(tree).encode()).hexdigest(), siblings


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield origin
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def _canonical(node: object) -> str:
    """``ast.dump`` without docstrings, nor the empty fields that differ between Pythons."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12.1 puts empty strings in an f-string's parts.
        node.values = [part for part in node.values if _canonical(part) != "''"]
    if isinstance(node, ast.AST):
        fields = ((name, _canonical(value)) for name, value in ast.iter_fields(node))
        return f"{type(node).__name__}({','.join(f'{n}={text}' for n, text in fields if text)})"
    if isinstance(node, list):
        return ",".join(filter(None, map(_canonical, node)))
    return "" if node is None else repr(node)

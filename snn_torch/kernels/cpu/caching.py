"""The disk cache of compiled loops. Numba's default cache tracks only the file that defines a loop."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache

_PACKAGE = Path(__file__).parents[2]
# Every module that a loop can take a function or a constant from. A test checks this against the imports.
SOURCE_PATTERNS = (
    "kernels/**/*.py",
    "functional/*.py",
    "settings/*.py",
    "io/categories.py",
    "io/columns.py",
    "shapes.py",
)


@cache
def hash_sources() -> str:
    paths = sorted(path for pattern in SOURCE_PATTERNS for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:16]


class _HashedFileNames(CompileResultCacheImpl):
    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        """The hash is in the name, because Numba unpickles an index before validating it, and writes it before data."""
        return f"{super().get_filename_base(fullname, abiflags)}.{hash_sources()}"


class SourceKeyedCache(FunctionCache):
    _impl_class = _HashedFileNames

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):  # on a full disk, the loop runs uncached
            for path in Path(self.cache_path).glob("*.nb[ic]"):
                if hash_sources() not in path.name:
                    path.unlink(missing_ok=True)
            super().save_overload(signature, compile_result)

"""CUDA C++ source text, with its local includes pasted in."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from pyruntime.errors import InvalidArgument

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the folder inside the package, a checkout beside it.
CUDA_SRC = (_PACKAGE if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent) / "cuda_src"

_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")


def read_source(path: Path, include_dirs: Sequence[Path] = ()) -> str:
    return _paste_file(path.resolve(), include_dirs, ())


def expand_source(text: str, include_dirs: Sequence[Path] = ()) -> str:
    return _paste_text(text, "source", include_dirs, ())


def _paste_file(path: Path, include_dirs: Sequence[Path], open_files: tuple[Path, ...]) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"cannot read the CUDA source {path}: {error}") from error
    pasted = _paste_text(text, path.name, [path.parent, *include_dirs], (*open_files, path))
    if not any(map(_PRAGMA_ONCE.match, text.splitlines())):
        return pasted
    guard = f"PASTED_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return f"#ifndef {guard}\n#define {guard}\n{pasted}\n#endif"


def _paste_text(
    text: str, name: str, include_dirs: Sequence[Path], open_files: tuple[Path, ...]
) -> str:
    """CuPy keys its cache by the text that it is given, so an edited header must change that.

    The #line directives keep the compiler's messages pointing at the original files.
    """
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), start=1):
        include = _LOCAL_INCLUDE.match(line)
        candidates = [folder / include[1] for folder in include_dirs] if include else []
        header = next((path.resolve() for path in candidates if path.is_file()), None)
        if _PRAGMA_ONCE.match(line) or header in open_files:
            lines.append("")
        elif header:
            lines += [_paste_file(header, include_dirs, open_files), f'#line {number + 1} "{name}"']
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"

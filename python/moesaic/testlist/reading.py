"""A list's lines, however an editor saved them."""

import codecs
import re
import shlex
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# All of Unicode's spaces lie below this. Text from a web page or from joined files also has ones of no width.
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each case with the number of its line. Blank lines and comments are left out."""
    data = path.read_bytes()
    encoding = next((name for mark, name in _ENCODINGS.items() if data.startswith(mark)), "utf-8")
    text = data.decode(encoding, errors="replace")  # A comment in another encoding does no harm.
    if "\0" in text:
        raise ValueError(
            f"{path} is not text in UTF-8, or in UTF-16 with a byte-order mark. Save it as UTF-8."
        )
    lines = (line.strip(_SPACES) for line in re.split(r"\r\n|\r|\n", text))
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]


def split_words(line: str) -> list[str]:
    """As a shell would, with nothing expanded."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = _SPACES, True, ""
    return list(lexer)

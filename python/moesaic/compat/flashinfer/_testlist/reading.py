"""A list's lines, however an editor saved them."""

import json
import re
import shlex
from pathlib import Path

# All of Unicode's spaces lie below this. Text from a web page or from joined files also has ones of no width.
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each case with the number of its line. Blank lines and comments are left out."""
    data = path.read_bytes()
    # JSON's encodings are UTF-8, 16 and 32, with or without a mark. A comment in another does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text. Save it as UTF-8.")
    lines = (line.strip(_SPACES) for line in re.split(r"\r\n|\r|\n", text))
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]


def split_words(line: str) -> list[str]:
    """As a shell would, with nothing expanded."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = _SPACES, True, ""
    return list(lexer)

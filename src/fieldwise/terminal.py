"""Keep untrusted text from controlling the terminal that displays it."""

import re

# The C0 controls except tab and line feed, DEL, the C1 controls (U+009B starts a sequence, as
# ESC [ does), and the bidirectional embeddings, overrides and isolates, which reorder a line.
_CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    r"""Replace each control character with its Python escape, such as `\x1b`."""
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def decode_argument(text: str) -> str:
    """Restore the UTF-8 that an ASCII locale escapes, so that `text` can match a cell."""
    return text.encode(errors="surrogateescape").decode(errors="replace")

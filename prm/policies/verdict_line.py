"""A judge's verdict line, which the text under judgement cannot forge: its marker is that text's hash."""

import hashlib
import re

from prm.policies.base import Completion
from prm.text.marks import after_thinking


def marker(judged: str) -> str:
    return f"Verdict-{hashlib.sha256(judged.encode(errors='replace')).hexdigest()[:16]}"


def marked_verdict(reply: Completion, judged: str, pattern: str) -> re.Match[str] | None:
    """The last line of a finished reply that holds the marker, then `pattern`, and nothing else."""
    if reply.finish_reason != "stop" or reply.thinking:
        return None
    line = re.compile(rf"[\W_]*{marker(judged)}[*:\s]+{pattern}[\W_]*", re.IGNORECASE)
    return next(filter(None, map(line.fullmatch, reversed(after_thinking(reply.text).splitlines()))), None)

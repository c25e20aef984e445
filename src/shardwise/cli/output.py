"""Printing a result as a report or as JSON."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwise.report import parts


def emit(
    report: Callable[[], parts.Report], content: Callable[[], Any] | None, html: Path | None = None
) -> None:
    """JSON if there is `content`, and else the report; and the page, if one is asked for."""
    if html:
        parts.save_html(report(), html)
    if content:
        print(json.dumps(content(), indent=2))
    else:
        parts.show(report())

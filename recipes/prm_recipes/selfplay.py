"""Self-play with a report."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError, PRMError, keeping
from prm.results import Result
from prm_recipes.report.facts import selfplay_facts
from prm_recipes.report.verdict import selfplay_verdict
from prm_train.engine.launch import leads
from prm_train.engine.metrics import METRICS_FILE


def reported(play: Callable[[], Result], out: Path) -> dict[str, Any]:
    """Plays, and writes the report, even of a run that fails on its way."""
    from prm_recipes.report.page import write_report  # it needs jinja

    if not leads():
        return play().model_dump(mode="json")
    report = partial(write_report, out / "report.html", f"Self-play in {out.resolve().name}")
    try:
        summary = play().model_dump(mode="json")
    except PRMError as error:
        if not isinstance(error, InputError) and (out / METRICS_FILE).exists():
            with suppress(OSError, PRMError):
                report({"Stopped": str(error)}, {}, {"Self-play": out}, ["Self-play did not finish."])
        raise
    with keeping(summary):
        report(selfplay_facts(summary), {}, {"Self-play": out}, selfplay_verdict(summary))
    return summary

"""Line charts as coordinates, for the page's inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

LEFT, RIGHT, TOP, BOTTOM = 64, 384, 10, 200
MOST_POINTS = 100

Point = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    y_name: str
    lines: dict[str, list[Point]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def chart(
    title: str,
    x_name: str,
    y_name: str,
    lines: Mapping[str, Sequence[Point]],
    x_scale: Literal["count", "doubling", "share", "number"] = "count",
    y_scale: Literal["share", "number"] = "share",
) -> Chart:
    """A share is shown in per cent. With `doubling`, equal distances along x are equal factors."""
    thinned = {name: _thinned(points) for name, points in lines.items() if points}
    xs, ys = ([point[axis] for points in thinned.values() for point in points] for axis in (0, 1))
    doubling = x_scale == "doubling"
    x_ticks, y_ticks = _doublings(xs) if doubling else _ticks(xs, x_scale == "count"), _ticks(ys)
    scale = math.log2 if doubling else float

    def across(x: float) -> float:
        return _placed(scale(x), scale(x_ticks[0]), scale(x_ticks[-1]), LEFT, RIGHT)

    def down(y: float) -> float:
        return _placed(y, y_ticks[0], y_ticks[-1], BOTTOM, TOP)

    return Chart(
        title,
        x_name,
        y_name,
        {name: [(across(x), down(y)) for x, y in points] for name, points in thinned.items()},
        [(across(x), _written(x, x_scale)) for x in x_ticks],
        [(down(y), _written(y, y_scale)) for y in y_ticks],
    )


def _written(tick: float, scale: str) -> str:
    return f"{100 * tick:g}%" if scale == "share" else f"{tick:,.8g}"


def _thinned(points: Sequence[Point]) -> list[Point]:
    size = math.ceil(len(points) / MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _doublings(values: Sequence[float]) -> list[float]:
    """Powers of two that span the values."""
    powers = range(math.floor(math.log2(min(values))), math.ceil(math.log2(max(values))) + 1)
    return [2.0**power for power in powers]


def _ticks(values: Sequence[float], whole: bool = False) -> list[float]:
    """Round numbers that span the values."""
    rough = max((max(values) - min(values)) / 5, whole) or 0.1
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    return [step * i for i in range(math.floor(min(values) / step), math.ceil(max(values) / step) + 1)]


def _placed(value: float, low: float, high: float, start: float, stop: float) -> float:
    return round(start + (stop - start) * ((value - low) / (high - low) if high > low else 0.5), 1)

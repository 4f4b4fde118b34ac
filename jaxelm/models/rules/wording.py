"""A rule and its exceptions in words."""

from typing import Any

import numpy as np

from jaxelm.core.status import Status
from jaxelm.model import Model
from jaxelm.table.encoding import Encoder

# In widths from its centre, where a Gaussian is at half its height.
HALF_HEIGHT = np.sqrt(2 * np.log(2))
_MOST_LEVELS = 3


def describe(found: Any) -> str:
    """The text of an `Exceptions` record that is on the host."""
    names = input_names(found)
    lines = [f"Rule{subject(found.classes)}:", f"  {_signed(found.offset)}"]
    terms = [f"{_signed(slope)} × {name}" for slope, name in zip(found.slope, names, strict=True)]
    longest = max(map(len, terms))
    for at, term in enumerate(terms):
        lines.append(f"  {term:{longest}}{_error(found.slope_error, at)}".rstrip())
        if found.curved[at]:
            lines.append(f"      curved: {curve_in_words(found, at)}")
    lines.append("Exceptions:" if found.active.any() else "No exceptions.")
    for at in np.flatnonzero(found.active).tolist():
        count = f"{found.rows[at]:,} row{'s' * int(found.rows[at] != 1)}"
        lines.append(f"  {sentence(found, at)} ({count}){_error(found.height_error, at)}")
    if found.active.all():
        lines.append("Every unit is in use, so there may be more exceptions: raise units.")
    if found.shares is not None:
        slopes, curves, exceptions = found.shares
        lines.append(
            f"Of the variation, the slopes explain {slopes:.0%}, the curves {curves:.0%} "
            f"and the exceptions {exceptions:.0%}."
        )
        if found.interaction[0] >= 0:
            along = " and ".join(names[at] for at in np.unique(found.interaction))
            lines.append(f"Structure is left along {along}, too wide for an exception.")
        if found.status != Status.OK:
            lines.append(f"The fit is flagged {Status(int(found.status)).name}: do not trust it.")
    return "\n".join(lines)


def curve_in_words(found: Any, at: int) -> str:
    """The slope at each end of one input's curve, and its steps."""
    low, high = (_each(slope, 2, "+") for slope in found.end_slopes[at])
    parts = [f"slope {low}" + f" at the low end and {high} at the high end" * (low != high)]
    for place, height in zip(found.step_at[at], found.step_height[at], strict=True):
        if height.any():
            dated = found.encoder and found.encoder.features[at].kind == "date"
            where = found.encoder.in_words(at, np.ceil(place)) if dated else f"{place:.5g}"
            parts.append(f"a step of {_signed(height)} at {where}")
    return "; ".join(parts)


def sentence(found: Any, at: int) -> str:
    """One exception, with its inputs in the table's order."""
    center, width = found.center[at], found.width[at]
    places = [
        _place(found.encoder, i, center[i], width[i])
        for i in np.flatnonzero(width < np.inf).tolist()
    ]
    where = f"where {' and '.join(places)}" if places else "everywhere"
    return f"{_signed(found.height[at])} {where}"


def input_names(found: Any) -> list[str]:
    """The names of a frame's features, or x0, x1 and so on."""
    if found.encoder:
        return list(map(str, found.encoder.features))
    return [f"x{at}" for at in range(len(found.slope))]


def class_names(model: Model) -> tuple[str, ...] | None:
    """A classifier's labels, or class 0, class 1 and so on."""
    if model.classes:
        return tuple(map(str, model.labels or (f"class {at}" for at in range(model.classes))))
    return None


def subject(classes: tuple[str, ...] | None) -> str:
    """What a classifier's numbers are in, as the end of a heading."""
    if not classes:
        return ""
    if len(classes) == 2:
        return f", in log-odds of {classes[1]}"
    return f", in scores of [{', '.join(classes)}]"


def level_name(encoder: Encoder, at: int, value: float) -> str:
    """What a feature of kind "level" or "missing" says when it is near 0, or near 1."""
    detail = encoder.features[at].detail
    name, levels = "missing" if detail is None else detail, encoder.column(at).levels
    if value >= 0.5:
        return name
    if len(levels) == 2 and detail in levels:
        return levels[levels[0] == detail] or "missing"
    return f"not {name}"


def _place(encoder: Encoder | None, at: int, center: float, width: float) -> str:
    if encoder is None:
        return f"x{at} is {_range(center, width)}"
    feature = encoder.features[at]
    if feature.kind in ("level", "missing"):
        elsewhere = np.exp(-0.5 / float(width) ** 2)
        rest = f" (else × {elsewhere:.2f})" if elsewhere > 0.05 else ""
        return f"{feature.column} is {level_name(encoder, at, center)}{rest}"
    if feature.kind in ("date", "rank"):
        steps = "days" if feature.kind == "date" else "levels"
        center = np.round(center) if width > 1 else center
        return f"{feature.column} is {encoder.in_words(at, center)} ± {_digits(width, 2)} {steps}"
    like = _nearest_levels(encoder, at, center, width) if at in encoder.looked_up else ""
    return f"{feature} is {_range(center, width)}{like}"


def _nearest_levels(encoder: Encoder, at: int, center: float, width: float) -> str:
    """The levels whose learned values put them above half the height, the nearest first."""
    before = sum(len(encoder.column(each).levels) for each in encoder.looked_up if each < at)
    levels, values = (
        encoder.column(at).levels,
        encoder.learned.value[len(encoder.features) + before :],
    )
    gaps = np.abs(values[: len(levels)] - center) / width
    near = [levels[each] or "missing" for each in np.argsort(gaps) if gaps[each] < HALF_HEIGHT]
    more = f" and {len(near) - _MOST_LEVELS} more" if len(near) > _MOST_LEVELS else ""
    return f" (as for {', '.join(near[:_MOST_LEVELS])}{more})" if near else ""


def _range(center: float, width: float) -> str:
    """The centre, to the last digit shown of the width."""
    center = round(float(center), 1 - int(np.floor(np.log10(width)))) + 0.0
    # A year has no comma.
    return f"{_digits(center, 12).replace(',', ',' * (abs(center) >= 1e4))} ± {_digits(width, 2)}"


def _error(errors: Any, at: int) -> str:
    if errors is None:
        return ""
    return "  undetermined" if np.isinf(errors[at]).all() else f"  s.e. {_each(errors[at], 2, '')}"


def _signed(values: Any) -> str:
    return _each(values, 3, "+")


def _each(values: Any, digits: int, sign: str) -> str:
    words = [_digits(value, digits, sign) for value in np.ravel(values)]
    return f"[{', '.join(words)}]" if np.ndim(values) else words[0]


def _digits(value: float, digits: int, sign: str = "") -> str:
    return f"{float(f'{value:.{digits}g}'):{sign},.{max(digits, 9)}g}"

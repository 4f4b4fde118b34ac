"""Text that spells numbers or dates, as `read_csv` leaves a column with one odd cell."""

import datetime as dt
import re
import zoneinfo
from collections.abc import Sequence

import numpy as np

# Among numbers or dates, these words mark a gap, in any letter case. Among levels they are levels.
GAP_WORDS = re.compile(
    r"|[-–—?.]+|#?n/?a|n\.a\.|<na>|na[nt]|nil|none|null|\\n|missing|unknown|0000-00-00", re.I
)
# The zone of a column whose times came with offsets only. They are read in UTC.
OFFSETS_ONLY = "Etc/GMT"
# A column with more levels than this is encoded by its levels' mean targets. The twelve
# months still get an indicator each.
MOST_LEVELS = 12

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d.*)?")
# What a reader would take for a date or a number. Only the plain forms among them are parsed.
LOOKS_LIKE = {
    "date": re.compile(
        r"(\d{1,4}([-/.])\d\d?\2\d{2,4}|\d{4}/\d\d?/\d|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}"
        r"|[a-z]{3,9} \d\d?, \d{4})([T ,].*)?",
        re.I,
    ),
    "number": re.compile(
        r"[-+−(]?[$€£¥]?\s?(\d+([.,'\s]\d{3})*([.,]\d*)?|\.\d+)(e[-+]?\d+)?\s?[%€)]?", re.I
    ),
}
_REMEDIES = {
    "date": "dates in ISO 8601, such as 2024-03-31. Correct the cell, or convert the column with "
    "pd.to_datetime and its format",
    "number": "numbers, such as -1234.5. Correct the cell, or read the file with its decimal= and "
    "thousands= marks",
}


def spelled_kind(words: Sequence[str]) -> str:
    """What a column with these distinct words holds: "number", "date", "digits" or "text".

    "digits" are many whole numbers and nothing else, which may be amounts or codes.
    """
    filled = [word for word in words if not GAP_WORDS.fullmatch(word)]
    joined = "\n".join(filled)
    if re.search(r"^0\d+$", joined, re.M) and not re.search("[-.,/]", joined):
        return "text"  # Codes, such as 02139.
    if all(map(str.isdecimal, words)):
        return "digits" if len(words) > MOST_LEVELS else "text"
    # Over two thirds must look alike. `parse` then names any stray among the rest.
    for kind, pattern in LOOKS_LIKE.items():
        if 3 * sum(bool(pattern.fullmatch(word)) for word in filled) > 2 * len(filled):
            return kind
    return "text"


def parse(name: str, word: str, kind: str, zone: str | None) -> float:
    """One cell of column `name`, as a number or as days since 1970 by the clock of `zone`."""
    if GAP_WORDS.fullmatch(word):
        return np.nan
    try:
        if kind == "number":
            return float({"True": 1, "False": 0}.get(word, word))
        moment = dt.datetime.fromisoformat(word if _ISO_DATE.fullmatch(word) else "")
    except ValueError:
        raise ValueError(
            f"column {name!r} holds text, such as {word!r}; expected {_REMEDIES[kind]}. If it "
            'holds levels, train on it with astype("category").'
        ) from None
    check_zone(name, moment.tzinfo, zone)
    if moment.tzinfo and moment.year not in (dt.MINYEAR, dt.MAXYEAR):
        moment = moment.astimezone(zoneinfo.ZoneInfo(str(zone)))
    return (moment.replace(tzinfo=None) - dt.datetime(1970, 1, 1)) / dt.timedelta(days=1)


def check_zone(name: str, found: object, zone: str | None) -> None:
    """Refuses a time that cannot be put on the clock of its column's `zone`."""
    if zone == (None if found else OFFSETS_ONLY):
        raise TypeError(
            f"column {name!r} has {'a' if found else 'a time with no'} time zone; expected "
            f"{'none' if found else 'one in every cell'}, as in the training rows. Use tz_localize "
            "to add a zone, or to remove one."
        )

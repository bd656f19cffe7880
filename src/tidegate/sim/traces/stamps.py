"""Times of arrival: numbers or dates. Only their differences matter, and none of those is guessed."""

import re
import warnings
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from dateutil import parser

from tidegate.sim.traces.entries import Entry, LineError, TimeUnit

DateOrder = Literal["day-first", "month-first"]
LONGEST_SPAN_DAYS = 3660
_UNIT_US: dict[TimeUnit, float] = {"s": 1e6, "ms": 1e3, "days": 86_400e6}
_UNIX_TIMES_S = (1e9, 4e9)  # 2001 to 2096
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_SECONDS = re.compile(r"\d:\d\d:\d\d|T\d{6}")
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)[/.-](\d\d?)[/.-](\d{2,4})")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class StampFormat(NamedTuple):
    """What the user says where the file does not."""

    unit: TimeUnit | None = None
    date_order: DateOrder | None = None


def to_microseconds(entries: list[Entry], given: StampFormat) -> list[int]:
    numeric = 2 * sum(map(_is_number, entries)) > len(entries)
    for entry in entries:
        if _is_number(entry) != numeric:
            like = "a number" if numeric else "a date"
            raise LineError(entry.line, f"the time {entry.stamp!r:.60} is not {like}, as the others are")
    stamps_us = _from_numbers(entries, given.unit) if numeric else _from_dates(entries, given.date_order)
    middle_us = sorted(stamps_us)[len(stamps_us) // 2]
    for entry, stamp_us in zip(entries, stamps_us, strict=True):
        if abs(stamp_us - middle_us) > LONGEST_SPAN_DAYS * _UNIT_US["days"]:
            raise LineError(entry.line, f"the time {entry.stamp!r:.60} is over ten years from the others")
    return stamps_us


def _is_number(entry: Entry) -> bool:
    return not isinstance(entry.stamp, str) or _NUMBER.fullmatch(entry.stamp) is not None


def _from_numbers(entries: list[Entry], given: TimeUnit | None) -> list[int]:
    values = [max(-1e18, min(float(str(entry.stamp).replace(",", ".")), 1e18)) for entry in entries]
    least_s, most_s = _UNIX_TIMES_S
    first = values[0]
    unix: TimeUnit | None = (
        "s" if least_s < first < most_s else "ms" if least_s < first / 1e3 < most_s else None
    )
    stamps_us = []
    for entry, value in zip(entries, values, strict=True):
        if (unit := given or entry.unit or unix) is None:
            raise LineError(entry.line, f"the time {entry.stamp} has no unit. Give --time-unit s, ms or days")
        stamps_us.append(round(value * _UNIT_US[unit]))
    return stamps_us


def _from_dates(entries: list[Entry], given: DateOrder | None) -> list[int]:
    day_first = (given or _date_order(entries)) == "day-first"
    dates = [_parse_date(entry, day_first) for entry in entries]
    for entry, date in zip(entries, dates, strict=True):
        if (date.tzinfo is None) != (dates[0].tzinfo is None):
            raise LineError(entry.line, "some times have a time zone and some have none")
    return [(date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) for date in dates]


def _date_order(entries: list[Entry]) -> DateOrder:
    lines: dict[tuple[int, ...], int] = {}  # where each date is first seen
    for entry in entries:
        if match := _DAY_AND_MONTH.search(str(entry.stamp)):
            lines.setdefault(tuple(map(int, match.groups())), entry.line)
    day_first = [line for date, line in lines.items() if date[0] > 12]
    month_first = [line for date, line in lines.items() if date[1] > 12]
    if day_first and month_first:
        raise LineError(month_first[0], f"this date has the month first, and line {day_first[0]} the day")
    if len(lines) > 1 and not (day_first or month_first):
        cause = "the dates could have the day or the month first. Give --date-order day-first or month-first"
        raise LineError(list(lines.values())[1], cause)
    return "day-first" if day_first else "month-first"


def _parse_date(entry: Entry, day_first: bool) -> datetime:
    text = str(entry.stamp)
    if not _SECONDS.search(text):
        raise LineError(entry.line, f"the time {text!r:.60} needs a date, hours, minutes and seconds")
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="error"):  # such as for a zone that it does not know
            day_first = day_first and _DAY_AND_MONTH.search(text) is not None
            date = parser.parse(text, default=datetime.min, dayfirst=day_first)
    except (ValueError, OverflowError, Warning):
        date = datetime.min
    if date.year == datetime.min.year:
        raise LineError(
            entry.line, f"{text!r:.60} is no date with a time. Write it as 2024-01-31 18:15:46.68"
        )
    return date

"""Reads the capture time of an image from its EXIF tags."""

import re
from datetime import datetime

from dateutil import parser
from PIL import ExifTags, Image

_YEAR_FIRST = re.compile(
    r"(?P<year>\d{4})[-:/.](?P<month>\d\d?)[-:/.](?P<day>\d\d?)"
    r"(\D+(?P<time>\d\d?:\d\d(:\d\d)?( ?[AP]M\b)?))?",
    re.IGNORECASE,
)


def read_capture_time(image: Image.Image) -> datetime | None:
    """Returns DateTimeOriginal, or else DateTime, in the camera's local time; None if it is unreadable."""
    try:
        exif = image.getexif()
        original = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
        return parse_exif_time(original or exif[ExifTags.Base.DateTime])
    except Exception:  # absent, corrupt, or from a clock that was never set
        return None


def parse_exif_time(text: str) -> datetime:
    """Parses `text`. Raises `ValueError` unless it has a complete date with unambiguous day and month.

    >>> parse_exif_time("2024/05/17 1:02:03 PM")
    datetime.datetime(2024, 5, 17, 13, 2, 3)
    """
    text = text.partition("\0")[0].strip()
    if match := _YEAR_FIRST.match(text):
        date = datetime(int(match["year"]), int(match["month"]), int(match["day"]))
        return datetime.combine(date, parser.parse(match["time"] or "00:00").time())
    # The two results differ if a field is missing, or if day and month can be exchanged.
    first: datetime = parser.parse(text, default=datetime(2000, 1, 1), ignoretz=True)
    second = parser.parse(text, default=datetime(2004, 3, 3), ignoretz=True, dayfirst=not text[:4].isdigit())
    if first != second:
        raise ValueError(f"the date {text!r} is incomplete or ambiguous")
    return first.replace(microsecond=0)

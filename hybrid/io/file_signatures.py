"""Identifies binary files that are passed instead of text, so that an error can name their format."""

_SIGNATURES = {
    b"PK\x03\x04": "a workbook (.xlsx, .ods, .numbers) or another ZIP archive",
    b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": "an Excel workbook (.xls) or another binary Office file",
    b"SQLite format 3\x00": "an SQLite database",
    b"PAR1\x15": "a Parquet file",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF-": "a PDF document",
    b"\xff\xd8\xff": "a JPEG image",
    b"\x89PNG": "a PNG image",
}


def identify_binary_format(content: bytes) -> str | None:
    """Returns the name of the format whose signature `content` starts with, or None.

    >>> identify_binary_format(b"%PDF-1.7"), identify_binary_format(b"file,label")
    ('a PDF document', None)
    """
    return next((name for signature, name in _SIGNATURES.items() if content.startswith(signature)), None)

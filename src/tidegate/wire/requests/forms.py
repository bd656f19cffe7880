"""Reads the short fields of an upload, and leaves its files alone."""

from contextlib import suppress

from python_multipart.multipart import MultipartParser, parse_options_header

MAX_VALUE_BYTES = 4096
MAX_PARTS = 256


class _Form:
    """Owns the part that is being parsed, and the fields so far."""

    def __init__(self) -> None:
        self.fields: dict[str, str] = {}
        self._parts = 0
        self._header_name = self._header_value = self._value = b""
        self._options: dict[bytes, bytes] = {}

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._options = parse_options_header(self._header_value)[1]
        self._header_name = self._header_value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start : min(end, start + MAX_VALUE_BYTES - len(self._value))]

    def on_part_end(self) -> None:
        if b"filename" not in self._options:
            name = self._options.get(b"name", b"")
            self.fields[name.decode(errors="replace")] = self._value.decode(errors="replace")
        self._parts, self._options, self._value = self._parts + 1, {}, b""
        if self._parts >= MAX_PARTS:
            raise ValueError("The rest is the engine's to read.")


def read_form(content_type: bytes, body: bytes) -> dict[str, str]:
    """Of a form that is broken, the fields before the break. The engine will judge it."""
    form = _Form()
    with suppress(ValueError, KeyError):
        parser = MultipartParser(
            parse_options_header(content_type)[1][b"boundary"],
            {
                "on_header_field": form.on_header_field,
                "on_header_value": form.on_header_value,
                "on_header_end": form.on_header_end,
                "on_part_data": form.on_part_data,
                "on_part_end": form.on_part_end,
            },
        )
        parser.write(body)
    return form.fields

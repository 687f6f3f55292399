"""What a field of a record may hold, in every format."""

from peer.errors import BadInput

# A record is whole in memory, and a stray quote would otherwise make one of the rest of the file.
MAX_RECORD_CHARACTERS = 16_000_000


def checked_text(value: object, name: str, place: str) -> str:
    if not isinstance(value, str):
        raise BadInput(
            f"{place}: field {name!r} is {'null' if value is None else 'not a string'}. "
            "Make it a string, or remove the record."
        )
    if len(value) > MAX_RECORD_CHARACTERS:
        raise too_large(place)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadInput(
            f"{place}: the text holds \\u{ord(value[error.start]):04x}, which is half of a character "
            "(a lone surrogate). Remove it, or the record."
        ) from error
    return value


def too_large(place: str) -> BadInput:
    return BadInput(
        f"{place}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Look for a quote that is never closed. Otherwise split the record, "
        "or save its text as a .txt file, which may have any size."
    )

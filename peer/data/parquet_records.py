"""Reads a Parquet file: only the columns that make its documents, one row group after another."""

import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

from peer.data.columns import FieldNames, find_columns
from peer.data.compression import Source, unpacked
from peer.data.room import require_room
from peer.errors import BadInput

_MAGIC = b"PAR1"
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's whole column at once
_BATCH_ROWS = 64

RowRange = tuple[Fraction, Fraction]  # where to start and stop, as shares of a file's rows
ALL_ROWS: RowRange = (Fraction(0), Fraction(1))


def parquet_texts(
    file: BinaryIO, name: str, compression: str | None, fields: FieldNames, rows: RowRange = ALL_ROWS
) -> Iterator[str]:
    # People also put .gz after a Parquet file whose columns are compressed inside it.
    if compression is None or _is_parquet(file):
        yield from _texts(file, name, fields, rows)
        return
    with tempfile.TemporaryFile() as whole:  # Parquet is read from its end
        for piece in unpacked(file, name, compression):
            require_room(Path(tempfile.gettempdir()), whole.tell(), name)
            whole.write(piece)
        yield from _texts(whole, name, fields, rows)


def _is_parquet(file: BinaryIO) -> bool:
    start = Source(file).read(len(_MAGIC))
    file.seek(0)
    return start == _MAGIC


def _texts(file: BinaryIO, name: str, fields: FieldNames, rows: RowRange) -> Iterator[str]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    source = Source(file)
    with source.refusing(name, "Parquet", OSError, pyarrow.ArrowException, UnicodeDecodeError):
        # No reading ahead and no threads: one that is still calling into Python hangs the exit.
        table = ParquetFile(
            source, pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
        )
        names = table.schema_arrow.names
        columns = find_columns(names, fields, name)
        places = sorted(set(columns.places.values()))
        read = [names[index] for index in places]
        for row, cells in _rows(table, read, rows):
            place = f"{name}, row {row + 1}"
            try:
                values = dict(zip(places, map(_value, cells), strict=True))
            except UnicodeDecodeError as error:
                raise BadInput(
                    f"{place}: the text is not valid UTF-8, which Parquet requires. Remove the row."
                ) from error
            yield columns.document(values, place)


def _rows(table: Any, columns: list[str], rows: RowRange) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each row's number and cells. Row groups outside the range are never read, and so never downloaded."""
    start, stop = (int(share * table.metadata.num_rows) for share in rows)
    end = 0
    for group in range(table.num_row_groups):
        row, end = end, end + table.metadata.row_group(group).num_rows
        if max(row, start) >= min(end, stop):
            continue
        for batch in table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
            first, row = max(row, start), row + len(batch)
            if first < row:
                wanted = batch.slice(len(batch) - (row - first), stop - first)
                yield from enumerate(zip(*map(wanted.column, columns), strict=True), first)
            if row >= stop:
                return


def _value(cell: Any) -> object:
    """The cell as JSON would give it."""
    return _without_nulls(cell.as_py(maps_as_pydicts="lossy"))


def _without_nulls(value: object) -> object:
    """Parquet gives an object every key that any other in its column has, with null for those it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

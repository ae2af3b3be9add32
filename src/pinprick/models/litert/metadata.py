"""The normalization and class names in a TensorFlow Lite file's optional metadata.

LiteRT has no reader for them. Field slots are those of tflite-support's `metadata_schema.fbs`.
"""

import io
import zipfile
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import number_types
from flatbuffers.table import Table

_SUBGRAPHS_SLOT = 3
_INPUTS_SLOT, _OUTPUTS_SLOT = 2, 3
_PROCESS_UNITS_SLOT, _FILES_SLOT = 4, 6
_NORMALIZATION_OPTIONS, _TENSOR_AXIS_LABELS = 1, 2
_MAX_LABEL_FILE_BYTES = 2**26


class Metadata(NamedTuple):
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """Both on the 0 to 255 scale, and empty if the file declares no normalization."""
    classes: list[str] | None = None


def read_metadata(content: bytes, output_index: int) -> Metadata:
    model = schema.Model.GetRootAs(content)
    entries = map(model.Metadata, range(model.MetadataLength()))
    entry = next((entry for entry in entries if entry.Name() == b"TFLITE_METADATA"), None)
    if entry is None:
        return Metadata()
    data = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
    subgraph = _read_tables(Table(data, Table(data, 0).Indirect(0)), _SUBGRAPHS_SLOT)[0]
    metadata = Metadata()
    for tensor in _read_tables(subgraph, _INPUTS_SLOT)[:1]:
        for unit in _read_tables(tensor, _PROCESS_UNITS_SLOT):
            if _read_byte(unit, 0) == _NORMALIZATION_OPTIONS:
                options = Table(data, unit.Indirect(unit.Pos + _get_offset(unit, 1)))
                metadata = Metadata(_read_floats(options, 0), _read_floats(options, 1))
    for tensor in _read_tables(subgraph, _OUTPUTS_SLOT)[output_index : output_index + 1]:
        for file in _read_tables(tensor, _FILES_SLOT):
            if _read_byte(file, 2) == _TENSOR_AXIS_LABELS:
                name = file.String(file.Pos + _get_offset(file, 0)).decode()
                # The label files are a ZIP archive appended to the model.
                with zipfile.ZipFile(io.BytesIO(content)).open(name) as labels:
                    text = labels.read(_MAX_LABEL_FILE_BYTES).decode("utf-8-sig")
                return metadata._replace(classes=text.rstrip().splitlines())
    return metadata


def _get_offset(table: Any, slot: int) -> int:
    """0 if the field is absent."""
    return table.Offset(4 + 2 * slot)


def _read_byte(table: Any, slot: int) -> int:
    return table.GetSlot(4 + 2 * slot, 0, number_types.Uint8Flags)


def _read_floats(table: Any, slot: int) -> tuple[float, ...]:
    offset = _get_offset(table, slot)
    return tuple(
        table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist() if offset else ()
    )


def _read_tables(table: Any, slot: int) -> list[Any]:
    if not (offset := _get_offset(table, slot)):
        return []
    start, count = table.Vector(offset), table.VectorLen(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(count)]

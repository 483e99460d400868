"""GGUF and safetensors files, written one tensor at a time."""

import json
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from scops.bars import tracked
from scops.export.weights import PendingTensor

type Writer = Callable[[Path], None]  # of an export that is known to fit its format

VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,  # of text, float32 or int32
}


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, PendingTensor],
    types: Mapping[str, gguf.GGUFValueType] = {},
) -> None:
    """A key that `types` leaves out gets the type that llama.cpp expects of such a value."""
    writer = gguf.GGUFWriter(path, metadata[gguf.Keys.General.ARCHITECTURE])
    for key, value in metadata.items():
        if isinstance(value, np.ndarray | list) and not len(value):
            continue  # The library writes no empty array.
        if isinstance(value, np.ndarray):
            items = gguf.GGUFValueType[value.dtype.name.upper()]
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, items)
        elif key != gguf.Keys.General.ARCHITECTURE:
            is_negative = type(value) is int and value < 0
            usual = gguf.GGUFValueType.INT32 if is_negative else VALUE_TYPES[type(value)]
            writer.add_key_value(key, value, types.get(key, usual))
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[tensor.kind]
        writer.add_tensor_info(
            name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=kind
        )
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    _append_data(path, tensors, writer.data_alignment)


def write_safetensors(path: Path, tensors: Mapping[str, PendingTensor]) -> None:
    """The library's writer wants every tensor in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": tensor.kind,
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    _append_data(path, tensors, alignment=1)


def _append_data(path: Path, tensors: Mapping[str, PendingTensor], alignment: int) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % alignment))
        for tensor in tracked(tensors.values(), "Writing"):
            data = np.ascontiguousarray(tensor.compute()).reshape(-1).view(np.uint8)
            assert data.nbytes == tensor.nbytes
            file.write(data.data)
            file.write(bytes(-data.nbytes % alignment))
            del data  # before the next one is computed

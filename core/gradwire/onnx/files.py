"""Opens an upload: one ONNX file, or a zip that holds it and its external data."""

import io
import math
import posixpath
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from gradwire.archives import ZIP_FAULTS
from gradwire.dtypes import Array
from gradwire.errors import ModelFileError, brief
from gradwire.limits import Limits
from gradwire.networks.operators import ELEMENT_TYPES

_ZIP_IT = "upload a zip that holds the .onnx file and its data files"


def _is_text(message: Any) -> bool:
    """Tell whether the strings are all UTF-8. The parser gives the others as bytes."""
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        return isinstance(message.name, str) and all(map(_is_text, message.external_data))
    return all(
        isinstance(item, str) if field.type == field.TYPE_STRING else _is_text(item)
        for field, value in message.ListFields()
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string"
        for item in (value if field.is_repeated else [value])
    )


class Upload:
    def __init__(self, source: bytes | Path, limits: Limits) -> None:
        self._limits, self._bytes, self._folder = limits, 0, ""
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[str, IO[bytes]] = {}
        self._file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")

    def close(self) -> None:
        self._file.close()

    def charge(self, size: int) -> None:
        self._bytes += size
        self._limits.check(
            "max_memory_bytes", "the model's bytes are at least", self._bytes, "make it smaller"
        )

    def _open(self, name: str) -> IO[bytes]:
        assert self._archive
        if name not in self._members:  # Kept open, since seeking back inflates from the start.
            self._members[name] = self._archive.open(name)
        return self._members[name]

    def _read(self, name: str, offset: int, size: int) -> bytes:
        try:
            member = self._open(name)
            member.seek(offset)
            return member.read(size)
        except ZIP_FAULTS as error:
            raise ModelFileError(
                f"cannot read {brief(name)} from the zip: {error}", "zip it again, unencrypted"
            ) from None

    def _unzipped(self) -> bytes:
        try:
            self._archive = zipfile.ZipFile(self._file)
        except ZIP_FAULTS:
            raise ModelFileError("the zip is damaged or cut short", "upload it again") from None
        # macOS adds a hidden twin of each file.
        found = [
            one
            for one in self._archive.infolist()
            if one.filename.lower().endswith(".onnx")
            and not posixpath.basename(one.filename).startswith("._")
        ]
        if len(found) != 1:
            raise ModelFileError(
                f"the zip holds {len(found)} .onnx files",
                "zip just one, with its data; for a PyTorch checkpoint, run torch.onnx.export",
            )
        total = sum(one.file_size for one in self._archive.infolist())
        self._limits.check("max_memory_bytes", "unzipped, its bytes are", total, "make it smaller")
        self._folder = posixpath.dirname(found[0].filename)
        return self._read(found[0].filename, 0, found[0].file_size)

    def model(self) -> onnx.ModelProto:
        is_zip = self._file.read(4) == b"PK\x03\x04"
        self._file.seek(0)
        model = onnx.ModelProto()
        try:
            model.ParseFromString(self._unzipped() if is_zip else self._file.read())
        except DecodeError:
            model.Clear()
        if not model.graph.output or not _is_text(model):
            raise ModelFileError(
                "the upload is not an ONNX model, or is cut short",
                "send the bytes of the .onnx file as the body, as curl --data-binary @FILE does",
            )
        return model

    def _external(self, tensor: onnx.TensorProto, size: int) -> bytes:
        """The location names a member of the zip, and is never opened as a path."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if not self._archive:
            raise ModelFileError(f"the weights are in another file, {brief(location)}", _ZIP_IT)
        name = posixpath.normpath(posixpath.join(self._folder, location.replace("\\", "/")))
        if name not in self._archive.NameToInfo:
            raise ModelFileError(f"the zip lacks the weights' file {brief(location)}", _ZIP_IT)
        return self._read(name, int(entries.get("offset", 0)), size)

    def array(self, tensor: onnx.TensorProto) -> Array:
        dtype = ELEMENT_TYPES[tensor.data_type]
        size = math.prod(tensor.dims) * dtype.itemsize
        self.charge(abs(size))
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return np.frombuffer(self._external(tensor, abs(size)), dtype).reshape(tensor.dims)
            return numpy_helper.to_array(tensor)
        except ModelFileError:
            raise
        except ValueError:
            raise ModelFileError(
                f"the data of {brief(tensor.name)} does not fill its shape",
                "export the model again, and upload its files whole",
            ) from None

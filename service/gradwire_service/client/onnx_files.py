"""Packs an ONNX file with the files that hold its external data."""

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from gradwire_service.client.remote import Failure


def _locations(message: Any) -> Iterator[str]:
    """Tensors may lie in attributes, subgraphs and functions, so look everywhere."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in value if field.is_repeated else [value]:
                yield from _locations(part)


@contextlib.contextmanager
def packed(path: Path) -> Iterator[IO[bytes]]:
    """Give the file itself, or a zip if it has external data."""
    import onnx  # It is slow to import, and no other command needs it.
    from google.protobuf.message import DecodeError

    try:
        locations = sorted(set(_locations(onnx.load(path, load_external_data=False))))
    except DecodeError:
        raise Failure(f"{path} is not an ONNX file.") from None
    with tempfile.TemporaryFile() if locations else path.open("rb") as body:
        if locations:
            with zipfile.ZipFile(body, "w", strict_timestamps=False) as archive:
                archive.write(path, path.name)
                for location in locations:
                    # A model from elsewhere must not make us upload the user's other files.
                    if Path(location).is_absolute() or ".." in Path(location).parts:
                        raise Failure(f"{path} names the file {location!r}, outside its folder.")
                    archive.write(path.parent / location, location)
            body.seek(0)
        yield body

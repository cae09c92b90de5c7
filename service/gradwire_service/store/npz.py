"""Reads an NPZ archive into mapped arrays. Nothing in it is unpickled."""

import errno
import shutil
import zipfile
from pathlib import Path
from tokenize import TokenError

import numpy as np

from gradwire.archives import ZIP_FAULTS
from gradwire.dtypes import Array
from gradwire.errors import LimitError, brief
from gradwire_service.problems import InvalidFile

_MOST_TENSORS = 512


def read_npz(path: Path, most_bytes: int) -> dict[str, Array]:
    """Members are unpacked beside `path`, under numbers."""
    tensors, where = dict[str, Array](), "the body"
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            # zipfile gives no more of a member than the size that it declares.
            if len(members) > _MOST_TENSORS or sum(one.file_size for one in members) > most_bytes:
                raise LimitError(
                    f"the archive unpacks past {most_bytes:,} bytes or {_MOST_TENSORS} tensors",
                    "send less, or raise the setting max_upload_bytes",
                )
            for number, member in enumerate(members):
                where, unpacked = (
                    f"the member {brief(member.filename)}",
                    path.with_name(str(number)),
                )
                with archive.open(member) as source, unpacked.open("wb") as target:
                    shutil.copyfileobj(source, target, 1 << 20)
                tensors[member.filename.removesuffix(".npy")] = np.lib.format.open_memmap(
                    unpacked, "r"
                )
    except (*ZIP_FAULTS, TypeError, SyntaxError, TokenError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The disk's fault.
        raise InvalidFile(
            f"{where} cannot be read as NumPy data: {brief(str(error), 200)}",
            "save arrays of numbers with numpy.savez",
        ) from None
    return tensors

"""Which GPU each process gets. Run as a module, this checks that its GPU can be used."""

import os
import subprocess
import sys

from gradwire.errors import DeviceError
from gradwire_service.settings import Settings

_JOBS_PER_DEVICE = 2  # Each has a CUDA context, of some hundred megabytes.


def environment(settings: Settings, position: int) -> dict[str, str]:
    """Deal the devices out in turn. A process sees only its own, so it can touch no other."""
    if settings.backend != "gpu":
        return {}
    numbers = settings.devices.split(",")
    number, visible = numbers[position % len(numbers)], os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {"CUDA_VISIBLE_DEVICES": number, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # As nvidia-smi.
    return {"CUDA_VISIBLE_DEVICES": dict(enumerate(visible.split(","))).get(int(number), "")}


def fitted(settings: Settings) -> Settings:
    """Size the pool to the devices, or end the program if one of them cannot be used."""
    if settings.backend != "gpu":
        return settings
    numbers = settings.devices.split(",")
    defaults = {"workers": len(numbers), "max_jobs": _JOBS_PER_DEVICE * len(numbers)}
    settings = settings.model_copy(
        update={key: n for key, n in defaults.items() if key not in settings.model_fields_set}
    )
    if settings.workers < len(numbers):
        sys.exit(f"gradwire: {len(numbers)} devices need a worker each; leave --workers out.")
    for position, number in enumerate(numbers):  # In a child, so that this one holds no context.
        command = [sys.executable, "-P", "-m", __name__, number]
        if subprocess.run(command, env=os.environ | environment(settings, position)).returncode:
            sys.exit(1)
    return settings


def main() -> None:
    from gradwire.backends import open_backend  # The supervisor does without NumPy and LLVM.

    try:
        open_backend("gpu")
    except DeviceError as error:
        sys.exit(f"gradwire: device {sys.argv[1]}: {error}")


if __name__ == "__main__":
    main()

"""The Open Inference Protocol, which Triton's and KServe's clients speak."""

from gradwire_service.api.v2.infer import routes
from gradwire_service.api.v2.metadata import router

__all__ = ["router", "routes"]

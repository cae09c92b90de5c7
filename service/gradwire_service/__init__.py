"""The gradwire server and its command line."""

from importlib.metadata import version

VERSION = version("gradwire")

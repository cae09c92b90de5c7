"""The structural primitives, from which the ops are built. Each carries all its rules."""

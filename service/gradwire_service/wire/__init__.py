"""Tensors on the wire: from body bytes to arrays, and back."""

"""HTTP/1.1, as a protocol class for uvicorn. It knows nothing of the routes."""

"""The stores that replicas share: PostgreSQL, and a bucket or a folder."""

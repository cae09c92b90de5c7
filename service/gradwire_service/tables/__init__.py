"""Tables: from CSV or Parquet to columns, and from columns to a model's tensors."""

"""What outlives a process: a catalogue in SQL, and immutable files of tensors."""

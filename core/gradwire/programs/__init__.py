"""Program text, and the questions that callers ask of it."""

"""Abstract interpretation of a function's syntax tree over symbolic values."""

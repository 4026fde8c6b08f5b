"""Search for a faster schedule by timing candidates."""

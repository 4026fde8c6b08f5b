"""Generate IR loops from a schedule tree."""

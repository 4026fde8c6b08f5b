"""The call path: cache, load and call compiled variants. It imports neither isl nor the IR."""

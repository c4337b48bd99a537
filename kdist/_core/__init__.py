"""Utilities that every layer uses: input conversion, arithmetic, indexing and devices."""

"""The ops: pure functions from arrays to accurate arrays, each with its derivative rule."""

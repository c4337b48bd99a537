"""The `kdist` command. Commands import JAX and Polars when they run, so `--help` is instant."""

from kdist.cli.app import main

__all__ = ["main"]

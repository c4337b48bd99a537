"""Drift detection against a reference of points, table rows or texts."""

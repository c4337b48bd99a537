"""Showing keywords: in a terminal, on a page, in a picture."""

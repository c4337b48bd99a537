"""What every way of showing a user's text shares."""

import re

# Control codes and direction overrides, but not white space. Valid in `re` and in Polars.
CONTROL_CODES = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")  # Okabe and Ito's


def replace_control_codes(text: str) -> str:
    """The text, as long as before, with each control code shown as a replacement character."""
    return re.sub(CONTROL_CODES, "\ufffd", text).replace("\r", " ")

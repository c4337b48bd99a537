"""The largest inputs that the text functions take. Past them they refuse at once."""

MAX_CHARACTERS = 20_000_000
MAX_DISTINCT_WORDS = 100_000
MAX_KEYWORDS = 1_000

BLOCK_CHARACTERS = 4_000_000  # how much text is worked on at once


def check_length(characters: int) -> None:
    """Refuse a text that is too long."""
    if characters > MAX_CHARACTERS:
        raise ValueError(f"a text has over {MAX_CHARACTERS:,} characters, the limit: split it")

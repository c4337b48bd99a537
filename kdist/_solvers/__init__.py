"""Private searches and optimizers behind `select`, `compress` and the tests."""

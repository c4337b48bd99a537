"""The columns of data frames: their types, and their encoding as coordinates."""

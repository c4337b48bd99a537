"""From texts to measures: which words count, what they weigh, and where they lie."""

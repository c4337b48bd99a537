"""From the measures of texts to their keywords."""

"""Finding the inputs that need no computing: those with an earlier row, and duplicates."""

"""Questions about results: search, duplicates and evaluation."""

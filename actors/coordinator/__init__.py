"""Jobs: what is left to do, who is doing it, and which rows are committed."""

"""A site's data: finding it, dividing it, and feeding it to a network."""

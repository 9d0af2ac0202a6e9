"""Reading results back: the rows of a file or a job, their embeddings and their images."""

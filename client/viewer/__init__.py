"""`shoal view` and `shoal report`: results as web pages."""

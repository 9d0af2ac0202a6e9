"""The files of the viewer's page and of a report. A browser takes them as they are."""

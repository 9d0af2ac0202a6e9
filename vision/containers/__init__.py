"""Files that hold many images: zip and tar archives, Parquet data sets and videos."""

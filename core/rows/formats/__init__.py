"""One reader for each file format. Each yields the file's records as a stream of `SourceRecord`."""

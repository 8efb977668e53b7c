"""Archives, and the details of text formats. May import `text`, `input_file` and `partitions`."""

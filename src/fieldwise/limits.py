"""Size limits, above which input is rejected. docs/data.md lists them for users."""

MAX_FIELDS = 2_000  # The cost of scoring a row is quadratic in its fields.
MAX_COLUMNS = 20_000  # In a table, including the columns that the model ignores.
MAX_NESTING_DEPTH = 8  # Structs or dicts inside each other, in one cell. Bounds recursion.
MAX_NESTED_KEYS = 1_000  # A column of dicts with more distinct keys is a map, not a struct.
MAX_ROW_FEATURES = 100_000  # Bounds the memory and the time that one row takes.
MAX_VECTOR_LENGTH = 4_096  # The time to learn a projection is cubic in it.
MAX_LINE_BYTES = 16 << 20  # Bounds the read buffer for a file without line breaks.
MAX_ARCHIVE_DEPTH = 4  # Layers of archives and compression. A .tar.gz of .csv.gz files has three.
MAX_ARCHIVE_MEMBERS = 100_000  # Bounds the memory and the time for an archive's headers.
MAX_EXPANSION_RATIO = 200  # Of an archive's content to its size. Logs compress 3 to 50 times.
MIN_EXPANSION_LIMIT = 256 << 20  # Bytes. So little takes about a second, whatever the ratio.
MAX_FEATURES = 1 << 30  # In a model. Feature indices are int32.
MAX_FACTORS = 1_024  # Bounds the size of a table row.
MAX_VALUE = 1e30  # The magnitude of a feature value or a label. It is finite as a float32.
MAX_CROSSES = 64  # In a model. Each is a field, and a lookup for every row.
MAX_CROSS_MEMBERS = 6  # The columns of one cross. Longer combinations hardly ever recur.

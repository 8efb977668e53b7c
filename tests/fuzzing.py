"""Fuzz the readers and the model loaders with mutated input, with bounds checks enabled.

    python tests/fuzzing.py COUNT [SEED]

Each input must give a result or a FieldwiseError. Otherwise the input is saved and the run fails.
fieldwise is imported only inside functions, because `main` must configure Numba first.
"""

import bz2
import faulthandler
import gzip
import io
import json
import lzma
import os
import random
import shutil
import sys
import tarfile
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

from data.archives import pack_tar, pack_zip

TIMEOUT_SECONDS = 300  # For one input, which may include kernel compilation.
COLUMN_NAMES = ["label", "user", "city", "price", "at", "tags"]
ROWS = [
    [i % 2, 10**18 + 4096 * (i % 3), ["Oslo", "Köln", ""][i % 3], i * 1.25 - 9,
     f"2024-01-{i + 5:02} {i:02}:30:00", ["[a]", "['a' 'b']", "[]"][i % 3]]
    for i in range(16)
]  # fmt: skip
# Strings that mutations insert: each is significant to some parser.
MUTATION_TOKENS = [
    *"\n\r\t ,;|:\"'#[]{}.-+eE0179\0\x1e\x1f\\/\ufeff\u0301\u2212\xa0",
    *['""', "\r\n", "nan", "inf", "1e999", "1e-999"],
    *["qid:", "null", "true", "Total", "label", "PM"],
    *["9" * 19, "9" * 400, "-9223372036854775808", "1.5e18", "1,234", "31/12/2024", "1/2/24"],
    *["Jan", "+01:00", "\\ud800", "[[1]]", "{}", "\n\n\n", "x" * 2000],
    *["::", "^", "(", ")", "array([", "np.str_(", " ... ", "\\u00e9", " |", "7.12346E+14"],
]
ROLES = (None, None, "category", "text", "number", "date", "list", "list-sum", "ignore")

MUTATION_COUNTS = (1, 1, 2, 4, 12)  # Mostly few, so that the input reaches the later stages.
SPAN_LENGTHS = (0, 1, 1, 3, 40)  # From an insertion point to about one line.
REPLACE_THRESHOLD = 0.7  # A uniform draw below this replaces one span.
DUPLICATE_THRESHOLD = 0.8  # Otherwise, a draw below this duplicates the span.
REPLACE_ALL_THRESHOLD = 0.93  # Otherwise, below this replaces its occurrences; above, truncates.
MAX_REPLACEMENTS = 40  # Bounds the growth of the text.
PACKING_PROBABILITY = 0.08  # Low, because compression and archives do not affect the parsers.
BYTE_CORRUPTION_PROBABILITY = 0.04  # Low, because a random byte often fails in decoding.
PACKED_CORRUPTION_PROBABILITY = 0.5  # High, because only that exercises the checks of a header.
# Offsets, lengths and type codes are small integers, and these bytes move them to their limits.
BOUNDARY_BYTES = (0, 1, 2, 8, 0x7F, 0x80, 0xFF)
PROFILING_PROBABILITY = 0.3  # Building an encoder is slower than encoding.


def make_seed_texts():
    """Return a small valid file in each text format."""

    def format_table(rows, separator):
        return "".join(separator.join(map(str, row)) + "\n" for row in rows)

    records = [dict(zip(COLUMN_NAMES, row)) | {"tags": ["a", "b"][: row[0] + 1]} for row in ROWS]
    semicolon_table = format_table([COLUMN_NAMES, *ROWS], ";")
    return [
        format_table([COLUMN_NAMES, *ROWS], ","),
        "Report;;;;;\n" + semicolon_table.replace(".", ",").replace("Oslo", '"O;""s\nlo"'),
        format_table(ROWS, "\t"),
        "".join(json.dumps(record) + "\n" for record in records),
        json.dumps(records),
        json.dumps([record | {"city": {"name": record["city"]}} for record in records], indent=1),
        format_table([COLUMN_NAMES, *ROWS], "::").replace("\n", "\r\n"),
        format_table([COLUMN_NAMES, *ROWS], "\t").replace("Oslo", '"Oslo').replace("ln", 'ln"'),
        semicolon_table.replace("['a' 'b']", "('a', 'b\\n')").replace("[a]", "array([1, 2])"),
        "".join(f"{i % 2}:{i + 1} 1:1 {i + 2}:0.5\n" for i in range(16)),
        "".join(
            f"{i % 2} {i + 1} 't{i}|user u{i % 3} age:.{i} |ad:2 a{i} | x\n" for i in range(16)
        ),
        "".join(f"{i % 2} 0:{i % 3}:1 1:{i}:0.5 1:7:1\n" for i in range(16)),
        "".join(f"{i % 2} user:u{i % 3}:1 ad:a#{i}:2e-1\n" for i in range(16)),
        "".join(f"{i % 2 * 2 - 1:+} qid:3 {i % 3}:1 9:{i}.5 # note\n" for i in range(16)),
    ]


def make_seed_arrow_files():
    """Return a small valid Arrow IPC file and stream, each with and without compression."""
    import pyarrow as pa

    columns = dict(zip(COLUMN_NAMES, map(list, zip(*ROWS))))
    table = pa.table(
        columns
        | {
            "city": pa.array([city or None for city in columns["city"]]).dictionary_encode(),
            "at": pa.array(columns["at"]).cast(pa.timestamp("s")),
            "tags": [["a", "b"][: index % 3] for index in range(len(ROWS))],
            "page": [{"title": f"t{index % 3}"} for index in range(len(ROWS))],
        }
    )
    contents = []
    for create_writer in pa.ipc.new_file, pa.ipc.new_stream:
        for compression in None, "zstd":
            stream = io.BytesIO()
            options = pa.ipc.IpcWriteOptions(compression=compression)
            with create_writer(stream, table.schema, options=options) as writer:
                writer.write_table(table, max_chunksize=len(ROWS) // 2)
            contents.append(stream.getvalue())
    return contents


def mutate_bytes(content, rng):
    """Mostly replace bytes, which keeps the other offsets valid. Sometimes truncate."""
    content = bytearray(content)
    for _ in range(rng.choice(MUTATION_COUNTS)):
        content[rng.randrange(len(content))] = rng.choice([*BOUNDARY_BYTES, rng.randrange(256)])
    if rng.random() >= REPLACE_ALL_THRESHOLD:
        del content[rng.randrange(len(content)) :]
    return content


def mutate_text(text, rng):
    """Apply random insertions, replacements, duplications and truncations."""
    for _ in range(rng.choice(MUTATION_COUNTS)):
        start = rng.randrange(len(text) + 1)
        stop = start + rng.choice(SPAN_LENGTHS)
        draw = rng.random()
        if draw < REPLACE_THRESHOLD:
            text = text[:start] + rng.choice(["", *MUTATION_TOKENS]) + text[stop:]
        elif draw < DUPLICATE_THRESHOLD:
            text = text[:stop] + text[start:]
        elif draw < REPLACE_ALL_THRESHOLD and text[start:stop]:
            text = text.replace(text[start:stop], rng.choice(MUTATION_TOKENS), MAX_REPLACEMENTS)
        else:
            text = rng.choice([text[:start], text[start:]])
    return text


PACKERS = (
    lambda content: pack_zip({"day=1/part": content, "day=2/part": content}),
    # The accent needs an extended header. Mutations would be wasted on the padding.
    lambda content: pack_tar({"tablé": content}).rstrip(b"\0") + bytes(tarfile.BLOCKSIZE),
    lambda content: gzip.compress(content, mtime=0),
    lambda content: bz2.compress(content[:99], 1) + bz2.compress(content[99:], 1),
    lambda content: lzma.compress(content, preset=0) + bytes(4),
)


def encode_and_corrupt(text, rng):
    """Return `text` as UTF-8, sometimes packed and sometimes with one byte replaced."""
    content = text.encode()
    corruption_probability = BYTE_CORRUPTION_PROBABILITY
    if rng.random() < PACKING_PROBABILITY:
        corruption_probability = PACKED_CORRUPTION_PROBABILITY
        for pack in rng.choices(PACKERS, k=rng.choice([1, 1, 2])):
            content = pack(content)
    content = bytearray(content)
    if content and rng.random() < corruption_probability:
        content[rng.randrange(len(content))] = rng.randrange(256)
    return content


def check_file_encoding(path, encoder):
    from data.encoded import read_batches

    for batch in read_batches(path):
        rows = encoder.encode(batch)
        rows.check_bounds(encoder.n_fields, encoder.n_features)
        assert len(rows) == len(batch)


def make_mutated_record(rng):
    record = dict(zip(COLUMN_NAMES, rng.choice(ROWS)))
    name = rng.choice(COLUMN_NAMES)
    cell = mutate_text(str(record[name]), rng)
    record[name] = rng.choice([cell, [cell, cell]])
    return record


def run_fuzz_case(path, encoder, rng):
    """Encode the file and a mutated record with `encoder`. Sometimes also profile the file."""
    from data.encoded import build_encoder_and_target

    from fieldwise import FieldwiseError

    with suppress(FieldwiseError):
        check_file_encoding(path, encoder)
    with suppress(FieldwiseError):
        rows = encoder.encode_records([make_mutated_record(rng)])
        rows.check_bounds(encoder.n_fields, encoder.n_features)
    if rng.random() < PROFILING_PROBABILITY:
        role = rng.choice(ROLES)
        task = rng.choice(["binary", "regression"])
        columns = {rng.randrange(len(COLUMN_NAMES)): role} if role else {}
        with suppress(FieldwiseError):
            new_encoder, _ = build_encoder_and_target(path, task=task, columns=columns)
            check_file_encoding(path, new_encoder)


def fuzz_readers(n_inputs, seed, output_directory):
    """Return how many of `n_inputs` mutated files fail, and save those in `output_directory`."""
    from data.encoded import build_encoder_and_target

    path = output_directory / "input"
    seed_corpus = []
    for content in *make_seed_texts(), *make_seed_arrow_files():
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        encoder, _ = build_encoder_and_target(path)
        seed_corpus.append((content, encoder))
    n_failures = 0
    for index in range(n_inputs):
        rng = random.Random(f"{seed} {index}")
        content, encoder = rng.choice(seed_corpus)
        if isinstance(content, str):
            path.write_bytes(encode_and_corrupt(mutate_text(content, rng), rng))
        else:
            path.write_bytes(mutate_bytes(content, rng))
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        try:
            run_fuzz_case(path, encoder, rng)
        except Exception:
            n_failures += 1
            saved_path = path.rename(output_directory / f"data-{index}")
            print(f"{saved_path}:\n{traceback.format_exc()}")
    faulthandler.cancel_dump_traceback_later()
    return n_failures


def main(n_inputs, seed=0):
    # Cached kernels ignore NUMBA_BOUNDSCHECK, so bounds-checked kernels need a separate cache.
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parent / "__pycache__" / "bounds-checked")
    import fuzz_models

    from fieldwise.errors import FieldwiseWarning

    output_directory = Path(tempfile.mkdtemp(prefix="fieldwise-fuzz-"))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.simplefilter("ignore", FieldwiseWarning)
        if n_failures := fuzz_readers(n_inputs, seed, output_directory):
            sys.exit(f"{n_failures} of {n_inputs} data files failed. See {output_directory}.")
    fuzz_models.fuzz(n_inputs, seed, output_directory)
    shutil.rmtree(output_directory)
    print(
        f"{n_inputs:,} mutated data files and {n_inputs:,} mutated model files each gave a result "
        "or a FieldwiseError."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

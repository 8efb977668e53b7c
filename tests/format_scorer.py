"""A reference scorer that implements docs/format.md and imports nothing from fieldwise.

It uses that page's symbols and keys: a term is an element of the encoder's `terms`, and an entry
(f, i, x) or (g, j, y) is a field, a feature and a value.
"""

import json
import math
import re
import struct
import unicodedata
import zlib
from datetime import UTC, datetime
from decimal import Decimal
from itertools import combinations

import numpy as np

DTYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U32": "<u4",
    "U8": "u1",
}
MISSING_KEY = 0x92EAAEF95B3C618F
FRACTION_KEY_BASE = 0x4F2AC71000000000
MISSING_TOKENS = r"na n/a nan null none nil <na> nat ? - \n #n/a #div/0! #value! #ref! #num! #name?"
FNV_OFFSET_BASIS = 0xCBF29CE484222325
FNV_PRIME = 0x100000001B3
PAIR_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
MEMBER_SALT = 0x9E3779B97F4A7C15
MEMBER_HASH_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
COUNT_EDGES = 0.5, 1.5, 2.5, 4.5, 8.5, 16.5, 64.5
DEFAULT_MAX_VALUE = 8
MAX_COORDINATE = 8
MAX_INT8_CODE = 127
FACTOR_ALIGNMENT = 4  # A float32 vector is padded to a multiple of this length.
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.


def compute_checksum(data):
    starts = range(0, len(data), 8)
    word_sum = sum(int.from_bytes(data[start : start + 8], "little") for start in starts)
    return f"{word_sum % 2**64:016x}"


def read_container(path):
    """Verify the checksums, and return the description and the tensors that scoring uses."""
    content = path.read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:data_start])
    description_text = header.pop("__metadata__")["fieldwise"]
    description = json.loads(description_text)
    tensors = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        data = content[data_start + start : data_start + stop]
        if name == "description_crc":
            assert data == struct.pack("<I", zlib.crc32(description_text.encode()))
            continue
        assert compute_checksum(data) == description["checksums"][name]
        if not name.startswith("state."):
            tensors[name] = np.frombuffer(data, DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return description, tensors


def compute_key(value, numeric_keys=False):
    text = "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
    if not text or (numeric_keys and text.lower() in MISSING_TOKENS.split()):
        return MISSING_KEY
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.0*)?", text) and abs(Decimal(text)) < 2**64:
        return int(Decimal(text)) % 2**64
    if numeric_keys and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        number = Decimal(text)
        if number == int(number) and abs(number) < 2**64:
            return int(number) % 2**64
        if not re.fullmatch(r"-?\d+", text):
            return FRACTION_KEY_BASE + struct.unpack("<I", struct.pack("<f", float(text)))[0]
    key = FNV_OFFSET_BASIS
    for byte in text.encode():
        key = (key ^ byte) * FNV_PRIME % 2**64
    return key


def compute_bin(term, cell):
    """Return the cell's feature, relative to the term's fallback feature."""
    if cell is None:
        return 0
    if term["kind"] == "number":
        number = float(cell)
    else:
        time = datetime.fromisoformat(cell)
        seconds = math.floor((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp())
        number = {
            "time": seconds,
            "weekday": (seconds // SECONDS_PER_DAY + EPOCH_WEEKDAY) % 7,
            "hour": seconds // SECONDS_PER_HOUR % 24,
            "minute": seconds // 60 % 1440,
        }[term["kind"]]
    return 1 + sum(edge < number for edge in term["edges"])


def compute_member_hash(key, term_index):
    z = (key + (term_index + 1) * MEMBER_SALT) % 2**64
    z = (z ^ z >> 30) * MEMBER_HASH_MULTIPLIERS[0] % 2**64
    z = (z ^ z >> 27) * MEMBER_HASH_MULTIPLIERS[1] % 2**64
    return (z ^ z >> 31) >> 4


class Scorer:
    def __init__(self, path):
        self.description, self.tensors = read_container(path)
        self.encoder = self.description["encoder"]
        self.terms = self.encoder.get("terms", [])
        self.field_names = list(dict.fromkeys(term["field"] for term in self.terms))

    def look_up_feature(self, term_index, key):
        fallback, stop = self.tensors["encoder.starts"][term_index : term_index + 2].tolist()
        keys = self.tensors["encoder.keys"].view("<u8").tolist()
        return next((i for i in range(fallback + 1, stop) if keys[i] == key), fallback)

    def encode_table_row(self, row):
        for term_index, term in enumerate(self.terms):
            f = self.field_names.index(term["field"])
            for i, x in self.encode_term(term_index, row):
                yield f, i, x

    def encode_term(self, term_index, row):
        """Return the feature and the value of each of the term's entries."""
        term = self.terms[term_index]
        if term["kind"] == "cross":
            return [(self.look_up_feature(term_index, self.compute_cross_key(term, row)), 1)]
        fallback = int(self.tensors["encoder.starts"][term_index])
        if term["kind"] == "statistic":
            return [(fallback + self.compute_statistic_bin(term_index, row), 1)]
        cell = row[term["column"]]
        if term["kind"] in ("number", "time", "weekday", "hour", "minute"):
            return [(fallback + compute_bin(term, cell), 1)]
        if term["kind"] == "vector":
            if not cell:
                return [(fallback, 1)]
            return list(enumerate(self.compute_coordinates(term_index, cell), fallback + 1))
        items = [cell] if term["kind"] == "category" else cell or [None]
        x = 1 / len(items) if term["kind"] == "list" else 1
        keys = [compute_key(item, term["loose"]) for item in items]
        return [(self.look_up_feature(term_index, key), x) for key in keys]

    def compute_coordinates(self, term_index, vector):
        mean, weights = (
            self.tensors[f"encoder.projection.{term_index}.{name}"].astype(float)
            for name in ("mean", "weights")
        )
        coordinates = weights @ (np.array(vector, np.float32) - mean)
        return np.clip(coordinates, -MAX_COORDINATE, MAX_COORDINATE).tolist()

    def compute_cross_key(self, term, row):
        key = 0
        for member in term["members"]:
            ((i, _),) = self.encode_term(member, row)
            key += compute_member_hash(int(self.tensors["encoder.keys"][i]), member)
        return key

    def compute_statistic_bin(self, term_index, row):
        """Return the row's feature, relative to the term's fallback feature."""
        term = self.terms[term_index]
        keys, counts, sums = (
            self.tensors[f"encoder.statistic.{term_index}.{name}"].tolist()
            for name in ("keys", "counts", "sums")
        )
        totals_by_key = dict(zip(keys, zip(counts, sums)))
        count, label_sum = totals_by_key.get(self.compute_cross_key(term, row), (0, 0))
        level = sum(edge < count for edge in COUNT_EDGES)
        if not level:
            return 0
        mean = (label_sum + term["prior"]) / (count + 1)
        edges = term["edges"]
        return 1 + (level - 1) * (len(edges) + 1) + sum(edge < mean for edge in edges)

    def encode_sparse_row(self, row):
        column_keys = [compute_key(term["column"]) for term in self.terms]
        id_ranges = self.encoder["id_ranges"]
        scales = self.tensors["encoder.scales"]
        for input_field, feature_id, x in row:
            if id_ranges is not None:
                names = (name for first, last, name in id_ranges if first <= feature_id <= last)
                input_field = next(names, "rest")
            if x and compute_key(input_field) in column_keys:
                term_index = column_keys.index(compute_key(input_field))
                f = self.field_names.index(self.terms[term_index]["field"])
                i = self.look_up_feature(term_index, compute_key(feature_id))
                scaled = x * float(scales[i]) if len(scales) else x
                max_value = self.encoder.get("max_value", DEFAULT_MAX_VALUE)
                yield f, i, min(max(scaled, -max_value), max_value)

    def encode_imported_row(self, row):
        n_ids = self.encoder["n_ids"]
        n_fields = self.encoder["n_known_fields"]
        is_normalized = self.encoder["normalise"]
        norm = math.hypot(*(x for _, _, x in row)) if is_normalized else 1
        for f, i, x in row:
            if x and 0 <= i < n_ids and (f < n_fields or self.encoder["peer"] == "xlearn"):
                yield min(f, n_fields), i, x / norm
                if is_normalized and n_fields == 0:
                    yield 0, n_ids + i, x / norm**2

    def get_vector(self, i, f):
        """Return v[i, f] as float64."""
        factors = self.tensors["factors"]
        k = self.description["n_factors"]
        f = f if self.description["family"] == "ffm" else 0
        if factors.dtype == np.float32:
            padded_factors = math.ceil(k / FACTOR_ALIGNMENT) * FACTOR_ALIGNMENT
            return factors[i, f * padded_factors :][:k].astype(float)
        if factors.dtype == np.int8:
            return factors[i, f].astype(float) * float(self.tensors["peaks"][i]) / MAX_INT8_CODE
        return factors[i, f].astype(float)

    def compute_pair_weight(self, f, i, g, j):
        if self.description["family"] != "poly2":
            return self.get_vector(i, g) @ self.get_vector(j, f)
        linear = self.tensors["linear"]
        n_features = len(self.tensors["encoder.keys"])
        if "encoder.pair_ids" in self.tensors:
            i, j = self.tensors["encoder.pair_ids"][[i, j]].tolist()
        pair_hash = (min(i, j) * 2**32 + max(i, j)) * PAIR_HASH_MULTIPLIER % 2**64 // 2**32
        return float(linear[n_features + pair_hash * (len(linear) - n_features) // 2**32])

    def predict(self, row):
        encode_row = {
            "table": self.encode_table_row,
            "crossed-table": self.encode_table_row,
            "entries": self.encode_sparse_row,
            "peer": self.encode_imported_row,
        }[self.encoder["kind"]]
        entries = list(encode_row(row))
        raw_score = self.description["bias"]
        raw_score += sum(float(self.tensors["linear"][i]) * x for _, i, x in entries)
        for (f, i, x), (g, j, y) in combinations(entries, 2):
            raw_score += self.compute_pair_weight(f, i, g, j) * x * y
        target = self.description["target"]
        score = target["shift"] + target["scale"] * raw_score
        return (1 + math.tanh(score / 2)) / 2 if target["task"] == "binary" else score

"""Mutate model files of fieldwise and of external tools. Each must be rejected or be usable."""

import copy
import io
import random
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import external_model_files
import numpy as np
from crossed_models import get_crossed_model
from sample_models import fit_entry_model, get_table_model, make_edge_case_rows, make_entry_text

from fieldwise import FieldwiseError, load
from fieldwise.interop import import_libffm, import_torchfm, import_xlearn
from fieldwise.model.file import serialize_model
from fieldwise.model.tensors import write_tensors

# Small counts, and values at the limits of fieldwise and of the integer dtypes.
INTEGERS = [0, 1, -1, 2, 3, 5, 255, 1999, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, -(2**63)]
# Strings that are valid somewhere in a description.
KEYWORDS = (
    "ffm fm poly2 linear table crossed-table entries peer category list number time hour minute "
    "cross statistic xlearn user"
)
OTHER_JSON_VALUES = [10**400, 0.5, 1e308, float("inf"), None, True, "", [], [[]], [1, 2], {}]
DTYPES = ["f8", "f4", "f2", "i8", "i4", "i1", "u4", "u1", "?"]
PREFIX_LENGTHS = [16, 64, 4000]  # Concentrate mutations in the header, which has the structure.


class SampleInputs(NamedTuple):
    """Valid input for the unmutated model."""

    data: Any  # For `score_batches`.
    record: dict  # For `predict_one`.


class FuzzCase(NamedTuple):
    write_file: Callable  # (path, rng): writes a mutated file.
    load_model: Callable  # (path)
    inputs: SampleInputs


def mutate_bytes(content, rng):
    """Overwrite, delete, insert or truncate bytes, at one or more offsets."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        prefix_length = min(len(content), rng.choice([*PREFIX_LENGTHS, len(content)]))
        start = rng.randrange(prefix_length + 1)
        size = rng.choice([1, 4, 8])
        integer_bytes = (rng.choice(INTEGERS) % 256**size).to_bytes(size, "little")
        stop, replacement = rng.choice(
            [
                (start + size, integer_bytes),
                (start + size, rng.randbytes(size)),
                (start + 1, rng.choice(b'0123456789-.,"e').to_bytes()),
                (start + size, b""),
                (start, integer_bytes),
                (len(content), b""),
            ]
        )
        content[start:stop] = replacement
    return bytes(content)


def mutate_json(node, rng):
    """Replace, delete or duplicate one value of a description, in place."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    # Prefer the encoder's state, which has the most invariants.
    preferred_keys = "encoder", "terms", "members"
    key = next((name for name in preferred_keys if name in node and rng.random() < 0.5), key)
    if isinstance(node[key], (dict, list)) and node[key] and rng.random() < 0.85:
        mutate_json(node[key], rng)
    elif rng.random() < 0.15:
        del node[key]
    elif isinstance(node, list) and rng.random() < 0.3:
        node.append(copy.deepcopy(node[key]))
    else:
        node[key] = copy.deepcopy(rng.choice([*INTEGERS, *KEYWORDS.split(), *OTHER_JSON_VALUES]))


def mutate_array(array, rng):
    """Return an array that differs in its dtype, its shape, its rows or one element."""
    mutation = rng.choice(["dtype", "shape", "rows", "extreme", "duplicate", "duplicate"])
    elements = array.flatten()
    if mutation == "dtype":
        return array.astype(rng.choice(DTYPES))
    if mutation == "shape" or not array.size or not array.ndim:
        scalar = np.zeros((), array.dtype)
        return rng.choice([elements, elements[None], elements[:0], scalar, array.T])
    if mutation == "rows":
        return rng.choice([array[:-1], array[1:], array[::-1], np.concatenate([array, array[:1]])])
    value = rng.choice([*INTEGERS, np.nan, np.inf, 3e38] if mutation == "extreme" else elements)
    elements[rng.randrange(elements.size)] = np.array(value).astype(elements.dtype)
    return elements.reshape(array.shape)


def write_mutated_model(description, tensors, path, rng):
    """Write valid checksums, so that loading reaches the checks that follow them."""
    description = copy.deepcopy(description)
    tensors = dict(tensors)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        name = rng.choice([*tensors, None])
        if name is None or rng.random() < 0.5:
            mutate_json(description, rng)
        elif rng.random() < 0.05:
            del tensors[name]
        else:
            tensors[name] = mutate_array(tensors[name], rng)
    write_tensors(path, description, tensors)


def write_mutated_bytes(content, path, rng):
    path.write_bytes(mutate_bytes(content, rng))


def write_mutated_archive(content, path, rng):
    """Write a valid ZIP archive of a PyTorch checkpoint, with one member mutated."""
    with zipfile.ZipFile(io.BytesIO(content)) as original, zipfile.ZipFile(path, "w") as mutated:
        names = original.namelist()
        mutated_name = rng.choice([names[0], rng.choice(names)])  # The first holds the structure.
        for name in names:
            member = original.read(name)
            mutated.writestr(name, mutate_bytes(member, rng) if name == mutated_name else member)


def _build_cases(directory):
    libffm_path = directory / "rows.ffm"
    libffm_path.write_text(make_entry_text(8, n_ids=15, n_fields=4))
    libsvm_path = directory / "rows.svm"
    libsvm_path.write_text(make_entry_text(8, fielded=False, n_ids=15))
    table_rows = make_edge_case_rows()
    table_inputs = SampleInputs(table_rows[-6:], table_rows[0])
    libffm_inputs = SampleInputs(libffm_path, {0: 1, 1: [2, 30], 7: 3})
    libsvm_inputs = SampleInputs(libsvm_path, {1: 1, 30: 2})
    index_inputs = SampleInputs(np.array([[1, 4, 2]]), {"f0": 1, "f1": 4, "f2": 2})

    bias, linear, factors = external_model_files.make_weights(5)
    torchfm_state = external_model_files.make_torchfm_state(bias, linear, factors)
    checkpoint = external_model_files.serialize_torch(torchfm_state)
    import_checkpoint = partial(import_torchfm, field_dims=external_model_files.FIELD_DIMS)

    def serialize_xlearn(family):
        return external_model_files.serialize_xlearn(family, bias, linear, factors)

    external_files = [
        (external_model_files.serialize_libffm(factors), import_libffm, libffm_inputs),
        (serialize_xlearn("ffm"), import_xlearn, libffm_inputs),
        (serialize_xlearn("fm"), import_xlearn, libffm_inputs),
        (serialize_xlearn("linear"), import_xlearn, libsvm_inputs),
        (checkpoint, import_checkpoint, index_inputs),
    ]
    models = [  # (model, bits, inputs)
        (get_table_model("ffm"), 32, table_inputs),
        (get_table_model("poly2"), 32, table_inputs),
        (get_table_model(pooled=False), 16, table_inputs),
        (get_table_model("fm"), 8, table_inputs),
        (get_crossed_model(), 32, table_inputs),
        (get_crossed_model(pooled=False), 8, table_inputs),
        (fit_entry_model(directory), 32, libffm_inputs),
        (fit_entry_model(directory, fielded=False), 8, libsvm_inputs),
    ]

    original_path = directory / "original"
    cases = [FuzzCase(partial(write_mutated_archive, checkpoint), import_checkpoint, index_inputs)]
    for content, import_model, inputs in external_files:
        original_path.write_bytes(content)
        models.append((import_model(original_path), 32, inputs))
        cases.append(FuzzCase(partial(write_mutated_bytes, content), import_model, inputs))
    for index, (model, bits, inputs) in enumerate(models):
        description, tensors = serialize_model(model.scorer, model.training, model.state, bits)
        write_tensors(original_path, description, tensors)
        load_model = partial(load, mmap=index % 2 == 0)
        write_model = partial(write_mutated_model, description, tensors)
        write_bytes = partial(write_mutated_bytes, original_path.read_bytes())
        # The checksums reject most byte mutations, so structural ones get twice the probability.
        for write_file in write_model, write_model, write_bytes:
            cases.append(FuzzCase(write_file, load_model, inputs))
    return cases


def _exercise_model(model, inputs):
    """A mutated model may reject the inputs, for example if one of its columns was renamed."""
    repr(model)
    model.encoder.describe()
    serialize_model(model.scorer, model.training, model.state)
    with suppress(FieldwiseError):
        for batch, raw_scores in model.score_batches(inputs.data, n_jobs=1):
            assert model.target.compute_predictions(raw_scores).shape == (len(batch),)
            rows = model.scorer.transform_rows(model.encoder.encode(batch))
            model.parameters.score(rows)  # Checks the bounds.
    with suppress(FieldwiseError):
        assert isinstance(model.predict_one(inputs.record), float)


def fuzz(n_files, seed, directory):
    """Load `n_files` mutated files, and count those that are "accepted" and "rejected".

    Any exception other than `FieldwiseError` propagates, and its file remains in `directory`.
    """
    directory = Path(directory)
    cases = _build_cases(directory)
    path = directory / "mutated"
    outcomes = Counter()
    for index in range(n_files):
        rng = random.Random(f"{seed} {index}")
        case = rng.choice(cases)
        path.unlink(missing_ok=True)  # The previous model may still have the file mapped.
        with warnings.catch_warnings(action="ignore"):
            case.write_file(path, rng)
            try:
                _exercise_model(case.load_model(path), case.inputs)
                outcomes["accepted"] += 1
            except FieldwiseError:
                outcomes["rejected"] += 1
            except Exception as error:
                error.add_note(f"Case {index} of seed {seed}; the file is {path}.")
                raise
    return outcomes

"""Read and encode data as training does, but without a solver, so that results compare exactly."""

from fieldwise.data.profiling.build import build_encoder, collect_value_counts
from fieldwise.data.profiling.profile import profile_data
from fieldwise.data.profiling.roles import choose_transforms
from fieldwise.data.readers.files import FileSource, open_source
from fieldwise.data.readers.text import ReadOptions
from fieldwise.data.spec import DataSpec

MIN_COUNT = 1  # Every value gets a feature.


def build_encoder_and_target(data, **spec_options):
    """Return the encoder and the target that training would build from `data`."""
    profile = profile_data(open_source(data), DataSpec(**spec_options), threads=1)
    transforms = choose_transforms(profile)
    value_counts = collect_value_counts(profile, transforms)
    return build_encoder(profile, transforms, value_counts, MIN_COUNT), profile.target


def convert_rows_to_lists(rows):
    """Return each row as a sorted list of (field, feature, value)."""
    offsets, *entry_arrays = (array.tolist() for array in rows.to_sparse().arrays)
    entries = list(zip(*entry_arrays, strict=True))
    return [sorted(entries[offsets[row] : offsets[row + 1]]) for row in range(len(rows))]


def read_batches(data):
    return [load_batch() for load_batch in open_source(data).iter_batch_loaders()]


def encode_data(encoder, data):
    """Encode all batches of `data`, in the form of `convert_rows_to_lists`."""
    return [
        row for batch in read_batches(data) for row in convert_rows_to_lists(encoder.encode(batch))
    ]


def encode_training_data(data, **spec_options):
    """Return the inputs of a solver: the treatment of each transform, the rows and the labels."""
    encoder, target = build_encoder_and_target(data, **spec_options)
    labels = [
        label
        for batch in read_batches(data)
        for label in target.read_labels(encoder.align_columns(batch)).tolist()
    ]
    treatments = [transform.kind for transform in encoder.transforms]
    return treatments, encode_data(encoder, data), labels


def get_treatments(data, **spec_options):
    """Return the treatment of each transform, by the transform's name."""
    encoder, _ = build_encoder_and_target(data, **spec_options)
    return {transform.name: transform.kind for transform in encoder.transforms}


def write_file(directory, content, name="rows.txt", **read_options):
    """Write text or bytes with no newline conversion, and return the file as a source."""
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return FileSource(path, ReadOptions(**read_options))

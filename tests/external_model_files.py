"""Model files in the formats of libffm, xLearn and torchfm, and those tools' score formulas."""

import io
import struct
from itertools import combinations

import numpy as np

N_FEATURES = 10
N_FIELDS = 3
FIELD_DIMS = (2, 5, 3)  # They sum to N_FEATURES.
SSE_LANES = 4
FLOAT_BYTES = 4
OPTIMIZER_STATE = 1.5  # A valid AdaGrad accumulator, as those are at least 1.


def make_weights(n_factors, seed=0):
    """Return a bias, linear weights and factors."""
    rng = np.random.default_rng(seed)
    linear = rng.normal(0, 0.5, N_FEATURES).astype(np.float32)
    factors = rng.normal(0, 0.5, (N_FEATURES, N_FIELDS, n_factors)).astype(np.float32)
    return 0.25, linear, factors


def _interleave_optimizer_state(weights, n_slots, axis):
    """Return the bytes of `weights`, stacked along `axis` with `n_slots - 1` arrays of state."""
    states = [np.full_like(weights, OPTIMIZER_STATE)] * (n_slots - 1)
    return np.stack([weights, *states], axis).tobytes()


def _pad_factors(factors):
    return np.pad(factors, [(0, 0), (0, 0), (0, -factors.shape[2] % SSE_LANES)])


def _group_factors(factors):
    return _pad_factors(factors).reshape(N_FEATURES, N_FIELDS, -1, SSE_LANES)


def serialize_libffm(factors, normalise=True, sse=True):
    header = struct.pack("<iiiB", *factors.shape, normalise)
    weights = _group_factors(factors) if sse else factors
    return header + _interleave_optimizer_state(weights, n_slots=2, axis=3)


def serialize_xlearn(
    model_type, bias, linear, factors, n_slots=2, loss_name="cross-entropy", declared_factors=None
):
    """`model_type` and `loss_name` are xLearn's names, and `n_slots` is its `aux_size`."""
    names = b"".join(
        struct.pack("<Q", len(name)) + name.encode() for name in (model_type, loss_name)
    )
    factor_bytes = {
        "ffm": _interleave_optimizer_state(_group_factors(factors), n_slots, axis=3),
        "fm": _interleave_optimizer_state(_pad_factors(factors)[:, 0], n_slots, axis=1),
        "linear": b"",
    }[model_type]
    n_fields = N_FIELDS if model_type == "ffm" else 0
    n_factors = declared_factors or factors.shape[2]
    sizes = [N_FEATURES, n_fields, n_factors, n_slots, N_FEATURES * n_slots]
    if factor_bytes:
        sizes.append(len(factor_bytes) // FLOAT_BYTES)
    linear_and_bias = np.append(linear, bias).astype(np.float32)
    linear_bytes = _interleave_optimizer_state(linear_and_bias, n_slots, axis=1)
    return names + np.array(sizes, "<u4").tobytes() + linear_bytes + factor_bytes


def make_torchfm_state(bias, linear, factors):
    import torch

    arrays = {"linear.bias": np.float32([bias]), "linear.fc.weight": linear[:, None]}
    arrays |= {f"ffm.embeddings.{f}.weight": factors[:, f] for f in range(N_FIELDS)}
    return {key: torch.tensor(array.copy()) for key, array in arrays.items()}


def serialize_torch(checkpoint):
    import torch

    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def parse_line(line):
    """Return the (field, id, value) entries of libffm text, or of libsvm text in field 0."""
    triples = [["0", *token.split(":")][-3:] for token in line.split()[1:]]
    return [(int(field), int(feature), float(value)) for field, feature, value in triples]


def compute_reference_score(line, model_type, bias, linear, factors, normalise):
    """Score one line by the formulas in `imported_encoder`, whose r is `scale` here."""
    entries = parse_line(line)
    scale = 1
    if normalise and model_type != "linear":
        scale = 1 / (sum(value**2 for _, _, value in entries) or 1)
    known_entries = [(f, i, value) for f, i, value in entries if i < N_FEATURES]
    score = bias + scale**0.5 * sum(linear[i] * value for _, i, value in known_entries)
    for (f, i, value_i), (g, j, value_j) in combinations(known_entries, 2):
        if model_type == "fm":
            score += scale**2 * value_i * value_j * (factors[i, 0] @ factors[j, 0])
        elif model_type == "ffm" and f < N_FIELDS and g < N_FIELDS:
            score += scale * value_i * value_j * (factors[i, g] @ factors[j, f])
    return score

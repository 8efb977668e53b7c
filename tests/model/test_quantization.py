import pytest

import fieldwise
from fieldwise import FieldwiseError
from fieldwise.datasets import make_clicks
from fieldwise.interop import save_for_serving
from fieldwise.model.file import FORMAT_VERSION
from fieldwise.model.tensors import read_tensors
from fieldwise.training.fit import fit
from fieldwise.training.settings import Settings


def test_quantization_shrinks_the_weights_and_preserves_the_log_loss(tmp_path):
    rows = make_clicks(12_000, fields=8, largest=300)
    training_rows = rows[:8000]
    test_rows = rows[8000:]
    settings = Settings(solver="sgd", n_factors=4, max_epochs=4, threads=1)
    model = fit(training_rows, settings=settings)
    weight_bytes = {}
    log_losses = {}
    for bits in 32, 16, 8:
        path = tmp_path / f"{bits}.fw"
        save_for_serving(model, path, bits)
        _, tensors = read_tensors(path, FORMAT_VERSION)
        weight_bytes[bits] = sum(
            array.nbytes for name, array in tensors.items() if not name.startswith("encoder.")
        )
        log_losses[bits] = fieldwise.evaluate(fieldwise.load(path), test_rows, n_jobs=1)["logloss"]
    assert weight_bytes[32] >= 2 * weight_bytes[16]
    assert weight_bytes[32] >= 3 * weight_bytes[8]
    assert log_losses[16] == pytest.approx(log_losses[32], rel=1e-3)
    assert log_losses[8] == pytest.approx(log_losses[32], rel=1e-3)


@pytest.mark.parametrize("bits", [16, 8])
def test_weights_that_overflow_float16_are_rejected(negated_model, bits, tmp_path):
    negated_model.parameters.linear[0] = 1e6
    with pytest.raises(FieldwiseError, match=rf"1e\+06 is too large for {bits} bits"):
        save_for_serving(negated_model, tmp_path / "m.fw", bits)

"""Public data files that users passed to other FFM tools."""

import numpy as np
import pytest
from data.encoded import encode_training_data

import fieldwise

FAST_TRAINING_OPTIONS = ("--epochs", 4, "--factors", 2, "--threads", 1, "--quiet")


@pytest.mark.filterwarnings("ignore::fieldwise.errors.FieldwiseWarning")
@pytest.mark.parametrize(
    ("train_file", "options", "test_file", "n_rows"),
    [
        ("wild/string_features.ffm", (), None, 300),
        ("wild/named_fields.ffm", (), None, 3),
        ("wild/unscaled_values.ffm", (), None, 300),
        ("wild/loan_train.ffm", (), "wild/loan_test.ffm", 185),
        ("wild/loan_train.csv", ("--label", "Loan_Status"), "wild/loan_test_no_label.csv", 300),
        ("wild/titanic_tabs.txt", (), None, 300),
        ("wild/higgs_no_header.csv", (), None, 300),
        ("wild/pandas_floats.csv", (), None, 200),
        ("wild/qid_comments.libsvm", ("--threshold", 0), None, 300),
        ("wild/made_crlf.libsvm", (), None, 300),
        ("libffm-text/small_train.txt", (), "libffm-text/small_test.txt", 200),
        ("libffm-text/tr.sp.gz", (), None, 1588),
    ],
)
def test_valid_file_trains_and_scores(
    train_file, options, test_file, n_rows, shared, tmp_path, cli
):
    model_path = tmp_path / "model.fw"
    cli("train", shared / train_file, "-o", model_path, *options, *FAST_TRAINING_OPTIONS)
    predictions = fieldwise.load(model_path).predict(shared / (test_file or train_file))
    assert len(predictions) == n_rows
    assert ((predictions > 0) & (predictions < 1)).all()
    assert np.ptp(predictions) > 0


@pytest.mark.parametrize(
    ("file_name", "options", "message"),
    [
        ("loan_test_no_label.csv", ("--label", "Loan_Status"), "no column 'Loan_Status'"),
        ("row_id_suffix.txt", (), "line 1: '33:193891:1%ID_87'"),
        ("qid_comments.libsvm", (), "has a third class, '1'"),
        ("comma_triples.txt", (), "is not field:feature:value"),
        ("made_truncated.ffm", (), "line 200: '11:'"),
    ],
)
def test_invalid_file_is_rejected(file_name, options, message, shared, tmp_path, cli):
    data_path = shared / "wild" / file_name
    error_output = cli("train", data_path, "-o", tmp_path / "model.fw", *options, ok=False)
    assert message in error_output
    assert not list(tmp_path.iterdir())


def test_line_endings_do_not_change_a_libsvm_file(shared, tmp_path):
    crlf_path = shared / "wild" / "made_crlf.libsvm"
    lf_path = tmp_path / "lf.libsvm"
    lf_path.write_bytes(crlf_path.read_bytes().replace(b"\r", b""))
    assert encode_training_data(crlf_path) == encode_training_data(lf_path)
